from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import RunError, Schedule, Set, Stage
from framework.optim import ClipNorm
from tests.engine.scripted_callbacks import at, calling, interrupt_at, killed_at
from tests.jobs import Tagger, assert_weights, classifying, network, rows, sequences, tagging
from tests.processes import on_ranks

EXAMPLES = sequences(60)
ADAM, SGD = partial(torch.optim.AdamW, lr=0.01), partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def changes(script):
    return at("on_step_done", {step: [Set(*pair, "test") for pair in each.items()] for step, each in script.items()})


def by_hand(make_optimizer, change, sizes, multiplier=lambda step: 1):
    """`change(rest, head)` edits the two groups after step 2."""
    torch.manual_seed(0)
    model, start = Tagger().double(), 0
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]
    optimizer = make_optimizer([{"params": rest}, {"params": list(model.head.parameters())}])
    for step, size in enumerate(sizes):
        if step == 2:
            change(*optimizer.param_groups)
        batch, start = EXAMPLES[start : start + size], start + size
        logits = torch.cat([model(example["tokens"][None])[0] for example in batch])
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.cat([example["labels"] for example in batch])).backward()
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * multiplier(step) * group.get("scale", 1)
            if "clip" in group:
                nn.utils.clip_grad_norm_(model.parameters() if group.get("all") else group["params"], group["clip"])
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("optimizer", "key", "value", "change"),
    [
        (ADAM, "head.lr_scale", 3, lambda rest, head: head.update(scale=3)),
        (ADAM, "weight_decay", 2, lambda *groups: [group.update(weight_decay=2) for group in groups]),
        (ADAM, "default.betas", [0.5, 0.6], lambda rest, head: rest.update(betas=(0.5, 0.6))),
        (ADAM, "head.beta2", 0.5, lambda rest, head: head.update(betas=(0.9, 0.5))),
        (ADAM, "head.eps", 0.1, lambda rest, head: head.update(eps=0.1)),
        (SGD, "head.momentum", 0.3, lambda rest, head: head.update(momentum=0.3)),
        (SGD, "head.clip_norm", 0.05, lambda rest, head: head.update(clip=0.05)),
        (SGD, "clip_norm", 0.05, lambda rest, head: rest.update(clip=0.05, all=True)),
    ],
)
def test_a_change_acts_as_editing_the_optimizer_does_and_outlives_the_schedule(optimizer, key, value, change):
    schedule = Schedule(1.0, {"decay": {"duration": 6, "to": 0.0, "curve": "linear"}})
    options = {"optimizer": optimizer, "groups": {"head": {}}, "clipping": None, "scheduler": schedule}
    tagging(EXAMPLES, 4, 6, callbacks=[changes({2: {key: value}})], **options).run()
    assert_weights("run", by_hand(optimizer, change, [4] * 6, lambda step: 1 - step / 6), 1e-10)


def test_a_torch_scheduler_neither_erases_nor_compounds_a_change():
    seen = []
    look = calling("on_update_starting", lambda event: seen.append(event.optimizer.param_groups[0]["momentum"]))
    cycle = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)
    classifying("plain", optimizer=SGD, scheduler=cycle, log_every=1).run()
    callbacks = [changes({2: {"lr_scale": 0.5, "momentum": 0.3}}), look]
    classifying(optimizer=SGD, scheduler=cycle, log_every=1, callbacks=callbacks).run()
    expected = [row["lr"] * (0.5 if row["step"] > 2 else 1) for row in rows("plain", "lr")]
    assert [row["lr"] for row in rows(having="lr")] == pytest.approx(expected)
    assert seen[2:] == [0.3] * 10


@pytest.mark.parametrize("ranks", [1, 3])
def test_batch_size_accumulation_and_duration_change_between_steps(ranks):
    script = [Set("batch_size", 9, "test"), Set("accumulation", 3, "test"), Set("duration", 6, "test")]

    def train():
        seen = []
        callbacks = [at("on_batch_ready", {2: script}, rank=0), calling("on_step_done", seen.append)]
        tagging(EXAMPLES, 4, 3, callbacks=callbacks, clipping=None).run()
        return [event.microbatches for event in seen]

    assert on_ranks(ranks, train)[0] == [1, 1, 3, 3, 3, 3]
    assert_weights("run", by_hand(ADAM, lambda *groups: None, [4, 4, 9, 9, 9, 9]), 1e-10)


def test_dropout_changes_as_if_the_model_had_been_built_with_it():
    classifying("built", model=partial(network, 0.6)).run()
    classifying("changed", callbacks=[at("on_run_start", {0: Set("dropout", 0.6, "test")})]).run()
    assert_weights("changed", "built")


def test_a_groups_dropout_resumes_exactly_in_a_stage_without_that_group():
    stages = {"first": Stage(2, groups={"body": {"match": "0"}}), "second": Stage(3)}
    change = changes({1: {"body.dropout": 0.6}})
    classifying("whole", stages=stages, callbacks=[change]).run()
    assert classifying(stages=stages, callbacks=[change, interrupt_at(3)]).run().status == "interrupted"
    classifying(stages=stages).run()
    assert_weights("run", "whole")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("lr_scale", 3, "from 0.1 to 2"),
        ("lr", 0.1, "Did you mean lr_scale"),
        ("eps", float("nan"), "must be a number"),
        ("weight_decay", True, "must be a number"),
        ("momentum", 0.5, "has no momentum"),
        ("betas", 0.9, "two numbers"),
        ("defualt.eps", 0.1, "Did you mean default"),
        (".duration", 20, "names no group"),
        ("batch_size", 2.5, "whole number"),
        ("duration", 1, "already past"),
        ("duration", "5min", "clock time"),
    ],
)
def test_a_change_out_of_bounds_is_refused(key, value, message):
    with pytest.raises(RunError, match=message):
        classifying(callbacks=[changes({2: {key: value}})], bounds={"lr_scale": [0.1, 2]}).run()


SCRIPT = {
    2: {"lr_scale": 2, "dropout": 0.4, "clip_norm": 0.3},
    4: {"batch_size": 5, "accumulation": 2, "betas": [0.5, 0.9]},
    7: {"duration": "4epochs"},
}


def steered(directory, *callbacks):
    schedule = Schedule(0.1, {"up": {"duration": "25%", "to": 1.0}, "down": {"duration": "rest", "to": 0.1}})
    options = {"duration": "3epochs", "scheduler": schedule, "checkpoint_every": 3, "log_every": 2}
    return classifying(directory, callbacks=[changes(SCRIPT), *callbacks], **options)


def test_a_steered_run_interrupted_at_every_step_equals_the_uninterrupted_one():
    steps = steered("whole").run().step
    assert steps == 4 + 3 * 6
    for _ in range(9):
        assert steered("parts", interrupt_at(*range(1, 10))).run().status == "interrupted"
    steered("parts").run()
    assert_weights("parts", "whole")
    assert rows("parts") == rows("whole")


@pytest.mark.parametrize("step", [5, 8])
def test_a_steered_run_that_is_killed_equals_the_uninterrupted_one(step):
    steered("whole").run()
    killed_at(step, partial(steered, "killed"))
    steered("killed").run()
    assert_weights("killed", "whole")
    assert rows("killed") == rows("whole")


def test_a_new_value_in_the_config_ends_the_live_change_of_that_setting():
    classifying(callbacks=[changes({2: {"clip_norm": 0.1, "lr_scale": 2}}), interrupt_at(3)]).run()
    seen = []
    classifying(callbacks=[calling("on_run_start", seen.append)], clipping=ClipNorm(5)).run()
    assert seen[0].run.changes == {"lr_scale": 2}
