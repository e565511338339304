from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from framework import (
    DropGradients,
    Evaluate,
    HoldSchedule,
    OverrideClipping,
    RollBack,
    RunError,
    Save,
    Schedule,
    Set,
    Skip,
    Stop,
)
from framework.optim import ClipNorm
from tests.engine.scripted_callbacks import at, calling
from tests.jobs import Tagger, assert_weights, classifying, result, rows, saved_steps, sequences, tagging
from tests.processes import on_ranks

EXAMPLES = sequences(40)
DECAY = {"decay": {"duration": 10, "to": 0.0, "curve": "linear"}}


def backward(model, step, size=4):
    batch = EXAMPLES[(step - 1) * size : step * size]
    logits = torch.cat([model(example["tokens"][None])[0] for example in batch])
    model.zero_grad()
    F.cross_entropy(logits, torch.cat([example["labels"] for example in batch])).backward()


def steered_by_hand():
    torch.manual_seed(0)
    model, clock, scale = Tagger().double(), 0, 1.0
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 10):
        backward(model, step)
        if step == 2:
            continue
        if step == 6:
            model.head.weight.grad = model.head.bias.grad = None
        if step != 4:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01 if step == 5 else 0.2)
        if step == 7:
            scale = 0.5
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - clock / 10) * scale
        optimizer.step()
        clock += step != 3
    return model


@pytest.mark.parametrize(("ranks", "handler"), [(1, "on_gradients_unscaled"), (3, "on_loss_computed")])
def test_directives_from_the_last_rank_alone_act_on_all(ranks, handler):
    script = {
        2: Skip("odd"),
        3: HoldSchedule("wait"),
        4: OverrideClipping(None, "free"),
        5: OverrideClipping(0.01, "tight"),
        6: DropGradients("head", "rest"),
        7: Set("lr_scale", 0.5, "slower"),
        8: [Save("keep", keep=True), Evaluate("look")],
        9: Stop("enough"),
    }

    def train():
        options = {"scheduler": Schedule(1.0, DECAY), "clipping": ClipNorm(0.2), "evaluate_every": None}
        seen = []
        callbacks = {"script": at(handler, script, ranks - 1), "seen": calling("on_step_done", seen.append)}
        runner = tagging(EXAMPLES, 4, 10, callbacks=callbacks, data={"val": EXAMPLES[:3]}, **options)
        return runner.run().status, [(event.step, event.reason) for event in seen if not event.applied]

    assert on_ranks(ranks, train) == [("stopped", [(2, "script: odd")])] * ranks
    assert_weights("run", steered_by_hand(), 1e-10)
    assert (result()["step"], result()["skipped"], result()["reason"]) == (9, 1, "script: enough")
    assert [row["step"] for row in rows(having="val/loss")] == saved_steps() == [8, 9]
    log = Path("run/run.log").read_text()
    assert all(f"({reason})" in log for reason in ("odd", "wait", "free", "tight", "rest", "slower", "keep", "look"))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("back", [RollBack("bad", 2), RollBack("bad")], ids=["named", "newest"])
def test_a_roll_back_forgets_the_updates_and_moves_past_their_data(ranks, back):
    torch.manual_seed(0)
    model = Tagger().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in (1, 2, 4, 5):
        backward(model, step)
        optimizer.step()
    script = at("on_step_done", {2: Save("good"), 3: back}, rank=0)
    on_ranks(ranks, lambda: tagging(EXAMPLES, 4, 5, callbacks=[script], clipping=None).run())
    assert_weights("run", model, 1e-10)


def test_a_pinned_checkpoint_stays_until_its_callback_pins_another():
    script = at("on_step_done", {2: Save("first", keep=True), 7: Save("second", keep=True)})
    on_disk = {}
    look = calling("on_checkpoint_saved", lambda event: on_disk.update({event.step: saved_steps()}))
    tagging(EXAMPLES, 4, 10, callbacks=[script, look], checkpoint_every=1, checkpoint_keep=1).run()
    assert (on_disk[6], on_disk[10]) == ([2, 6], [7, 10])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Set("lr_scale", 0.5, "a"), Set("lr_scale", 2, "b")),
        (OverrideClipping(None, "a"), OverrideClipping(1.0, "b")),
        (Set("betas", [0.5, 0.9], "a"), Set("beta1", 0.8, "b")),
    ],
)
def test_a_conflict_across_ranks_names_both_callbacks_on_every_rank(first, second):
    def train():
        callbacks = {"one": at("on_batch_ready", {2: first}, 0), "other": at("on_gradients_unscaled", {2: second}, 1)}
        with pytest.raises(RunError, match="one and other conflict"):
            classifying(callbacks=callbacks).run()

    on_ranks(2, train)


def test_callbacks_that_agree_do_not_conflict():
    callbacks = [at("on_step_done", {2: Set("lr_scale", value, "why")}) for value in (2, 2.0)]
    classifying(callbacks=callbacks, log_every=1, duration=3).run()
    assert [row["lr"] for row in rows(having="lr")] == [0.01, 0.01, 0.02]


@pytest.mark.parametrize(
    ("handler", "directive", "message"),
    [
        ("on_step_done", Skip("late"), "moment for it has passed"),
        ("on_update_starting", OverrideClipping(1.0, "late"), "moment for it has passed"),
        ("on_batch_ready", OverrideClipping(-1, "bad"), "above 0"),
        ("on_batch_ready", DropGradients("haed", "bad"), "no parameter matches"),
        ("on_step_done", RollBack("none"), "no such checkpoint"),
        ("on_step_done", Set("beta1", 1.0, "bad"), "from 0 to"),
    ],
)
def test_one_refused_directive_keeps_the_others_from_acting(handler, directive, message):
    runs = []
    callbacks = {
        "good": at(handler, {2: Set("weight_decay", 0.5, "fine")}),
        "bad": at(handler, {2: directive}),
        "look": calling("on_run_start", runs.append),
    }
    with pytest.raises(RunError, match=f"bad asked for .*{message}"):
        tagging(EXAMPLES, 4, 5, callbacks=callbacks, optimizer=partial(torch.optim.AdamW, weight_decay=0.1)).run()
    assert runs[0].optimizer.param_groups[0]["weight_decay"] == 0.1
