"""Stages, the replaceable step, and what a crash leaves."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import ConfigError, Data, Pad, RunError, Runner, Schedule, Set, Stage
from framework.callbacks import Statistics
from framework.core.errors import PeerError
from framework.optim import FP64
from framework.parallel import DDP
from tests.engine.scripted_callbacks import at, interrupt_at, killed_at
from tests.jobs import (
    Tagger,
    assert_weights,
    classifying,
    network,
    points,
    result,
    rows,
    saved_steps,
    sequences,
    tagging,
)
from tests.processes import on_ranks

FIRST, SECOND = sequences(24), sequences(12, seed=1)
BOTH_REDUCTIONS = [(1, DDP()), (3, DDP()), (3, DDP(bucket_mb=1e-5))]


@pytest.mark.parametrize(("ranks", "parallel"), BOTH_REDUCTIONS)
def test_stages_match_the_loops_that_one_would_write(ranks, parallel):
    torch.manual_seed(0)
    model = Tagger().double()
    adam, sgd = torch.optim.AdamW(model.parameters(), lr=0.01), torch.optim.SGD(model.parameters(), lr=0.1)
    plan = [(adam, FIRST[4 * step : 4 * step + 4], step < 3, 0.01) for step in range(5)]
    plan += [(sgd, SECOND[6 * (step % 2) :][:6], False, 0.1 * (1 - step / 4)) for step in range(4)]
    for optimizer, batch, head_only, rate in plan:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith("head") or not head_only)
        logits = torch.cat([model(example["tokens"][None])[0] for example in batch])
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.cat([example["labels"] for example in batch])).backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    stages = {
        "head": Stage(3, freeze="!head"),
        "all": Stage(2),
        "anneal": Stage(
            "2epochs",
            Data(SECOND, collate=Pad(), batch_size=6, shuffle=False),
            optimizer=partial(torch.optim.SGD, lr=0.1),
            scheduler=Schedule(1.0, {"decay": {"duration": "rest", "to": 0.0, "curve": "linear"}}),
        ),
    }
    on_ranks(ranks, lambda: tagging(FIRST, 4, 1, stages=stages, clipping=None, parallel=parallel).run())
    assert_weights("run", model, 1e-10)


def staged(directory, *callbacks):
    decay = Schedule(1.0, {"decay": {"duration": "rest", "to": 0.1}})
    other = Data(points(20, 2), points(5, 3), batch_size=7)
    stages = {"head": Stage(3, freeze="0"), "all": Stage(3, scheduler=decay), "other": Stage("1epoch", other)}
    steer = at("on_step_done", {2: Set("lr_scale", 2, "test"), 4: Set("batch_size", 5, "test")})
    return classifying(directory, stages=stages, callbacks=[steer, *callbacks], log_every=2, checkpoint_every=2)


def test_stages_resume_exactly_from_every_step():
    assert staged("whole").run().step == 9
    for step in range(1, 9):
        stopped = staged("parts", interrupt_at(step)).run()
        assert (stopped.status, stopped.step) == ("interrupted", step)
    staged("parts").run()
    killed_at(4, partial(staged, "killed"))
    staged("killed").run()
    for directory in ("parts", "killed"):
        assert_weights(directory, "whole")
        assert rows(directory) == rows("whole")


def test_a_mistake_in_a_later_stage_is_refused_before_training():
    with pytest.raises(ConfigError, match="no parameter matches 'haed'"):
        tagging(FIRST, 4, 1, stages={"first": Stage(2), "second": Stage(2, freeze="haed")}).run()
    assert not saved_steps()


def gan():
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": critic})


def critic_loss(model, batch):
    real, noise = batch
    return (F.softplus(-model.critic(real)) + F.softplus(model.critic(model.generator(noise)))).mean()


def generator_loss(model, batch):
    return F.softplus(-model.critic(model.generator(batch[1]))).mean()


def alternate(update):
    update(critic_loss, only="critic", name="critic")
    update(generator_loss, only="generator", name="generator")


PAIRS = torch.utils.data.TensorDataset(points(21).tensors[0] + 2, points(21, 1).tensors[0])


def adversarial(directory="run", step=alternate, **settings):
    schedule = Schedule(1.0, {"decay": {"duration": 6, "to": 0.0, "curve": "linear"}})
    options = {"optimizer": partial(torch.optim.Adam, lr=0.01), "precision": FP64(), "trackers": [], "device": "cpu"}
    options |= {"directory": directory, "duration": 6, "scheduler": schedule, "log_every": 1, **settings}
    return Runner(gan, critic_loss, Data(PAIRS, batch_size=7, shuffle=False), step=step, **options)


@pytest.mark.parametrize(("ranks", "parallel"), BOTH_REDUCTIONS)
def test_a_step_function_matches_a_gan_with_two_optimizers(ranks, parallel):
    torch.manual_seed(0)
    model, expected = gan().double(), []
    optimizers = {name: torch.optim.Adam(model[name].parameters()) for name in model}
    for step in range(6):
        batch, row = [each.double() for each in PAIRS[7 * (step % 3) : 7 * (step % 3) + 7]], {}
        for name, task in (("critic", critic_loss), ("generator", generator_loss)):
            model.zero_grad()
            (loss := task(model, batch)).backward()
            nn.utils.clip_grad_norm_(model[name].parameters(), 1.0)
            optimizers[name].param_groups[0]["lr"] = 0.01 * (1 - step / 6)
            optimizers[name].step()
            row[f"train/{name}/loss"] = loss.item()
        expected.append(row)
    on_ranks(ranks, lambda: adversarial(parallel=parallel).run())
    assert_weights("run", model, 1e-10)
    for row, reference in zip(rows(), expected, strict=True):
        assert {key: row[key] for key in reference} == pytest.approx(reference)


def test_a_step_function_resumes_exactly_and_can_be_watched():
    adversarial("whole").run()
    assert adversarial(callbacks=[interrupt_at(2)]).run().step == 2
    adversarial(callbacks=[Statistics(every=6)]).run()
    assert_weights("run", "whole")
    assert {"stats/gradient/norm/generator", "stats/update/norm/critic.0"} <= set(
        rows(having="stats/weight/norm/generator")[0]
    )


def test_a_step_function_must_update():
    with pytest.raises(RunError, match="at least once"):
        adversarial(step=lambda update: None).run()


def test_a_crash_between_the_updates_of_a_step_saves_nothing():
    def crashing(update):
        update(critic_loss, only="critic")
        update(generator_loss if update.run.progress.step < 3 else lambda model, batch: 1 / 0, only="generator")

    with pytest.raises(ZeroDivisionError):
        adversarial(step=crashing).run()
    assert not saved_steps()


class Fragile:
    """Example 27 is in the fourth batch, and on the second of three ranks."""

    def __init__(self, where):
        self.where, self.base = where, points(40)

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        if index == 27 and self.where == "data":
            raise OSError("unreadable")
        return (*self.base[index], index)

    def task(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if 27 in batch[2] and self.where == "task":
            raise OSError("unreadable")
        return loss


@pytest.mark.parametrize("where", ["task", "data"])
@pytest.mark.parametrize(("ranks", "parallel"), BOTH_REDUCTIONS)
def test_a_crash_saves_the_last_completed_step(where, ranks, parallel):
    def job(directory, where):
        data = {"train": (fragile := Fragile(where)), "val": None, "shuffle": False}
        model = partial(network, batch_norm=True)
        return classifying(directory, model=model, task=fragile.task, data=data, parallel=parallel, duration=5)

    def crash():
        with pytest.raises((OSError, PeerError)) as caught:
            job("run", where).run()
        return caught.type

    assert on_ranks(ranks, crash) == ([OSError] if ranks == 1 else [PeerError, OSError, PeerError])
    assert (saved_steps(), result()["status"]) == ([3], "failed")
    on_ranks(ranks, lambda: [job(directory, None).run() for directory in ("run", "whole")])
    assert_weights("run", "whole")
    assert rows() == rows("whole")


def test_a_step_function_sees_true_counts_between_its_updates():
    seen = []

    def counting(update):
        for task, part in ((critic_loss, "critic"), (generator_loss, "generator")):
            seen.append((update.run.progress.step, update.run.progress.updates, update.run.progress.tokens))
            update(task, only=part)

    adversarial(step=counting, log_every=None).run()
    assert seen == [(step, 2 * step + made, 7 * (step + made)) for step in range(6) for made in (0, 1)]


def test_a_stage_resumes_in_the_same_order_when_a_later_one_returns_to_its_data():
    def job(directory):
        first, again, between = (Data(points(30, seed), batch_size=8) for seed in range(3))
        stages = {name: Stage(3, data) for name, data in zip("abcd", (first, again, between, again))}
        return classifying(directory, stages=stages)

    job("whole").run()
    job("run").run(pause_at=4)
    job("run").run()
    assert_weights("run", "whole")


def test_a_step_function_may_catch_a_failed_update_and_make_another():
    def fallback(update):
        try:
            update(lambda model, batch: 1 / 0)
        except ZeroDivisionError:
            alternate(update)

    adversarial("plain").run()
    adversarial(step=fallback).run()
    assert_weights("run", "plain")
