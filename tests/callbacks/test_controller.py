import math

import pytest

from framework import ConfigError, RunError, Stage
from framework.callbacks import Controller
from framework.callbacks.controller import OF_A_GROUP, OF_THE_RUN
from tests.engine.scripted_callbacks import calling, interrupt_at
from tests.jobs import assert_weights, classifying, rows
from tests.processes import on_ranks


class Counting:
    """A policy with state."""

    sizes = None

    def start(self, observation_size, action_size):
        self.sizes, self.observations, self.calls = (observation_size, action_size), [], 0

    def __call__(self, observation):
        self.observations.append(observation)
        self.calls += 1
        return [[0.5, -1], [7, math.nan], [-1, 1], [0, 0]][self.calls - 1]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def controlled(directory, *more, **settings):
    controller = Controller(Counting(), {"lr_scale": [0.25, 4], "batch_size": [4, 16]}, every=3)
    return controller, classifying(directory, callbacks=[controller, *more], log_every=1, **settings)


def test_one_ranks_policy_sets_bounded_values_on_all_and_resumes():
    def train():
        controlled("parts", interrupt_at(4))[1].run()
        controlled("parts")[1].run()
        sizes = []
        controller, runner = controlled("whole", calling("on_step_done", lambda e: sizes.append(e.run.batch_size)))
        runner.run()
        return controller.policy.sizes is not None, sizes[::3]

    assert on_ranks(2, train) == [(True, [8, 4, 4, 16]), (False, [8, 4, 4, 16])]
    assert [row["lr"] for row in rows("whole", "lr")][::3] == pytest.approx([0.01, 0.02, 0.04, 0.0025])
    assert_weights("parts", "whole")


def test_observations_have_the_announced_size_and_mask_what_is_unknown():
    def spoil(event):
        if event.step == 6:
            event.batch[0].fill_(math.nan)

    poison = calling("on_batch_ready", spoil)
    stages = {"first": Stage(7, groups={"head": {"match": "4"}}), "second": Stage(5)}
    controller, runner = controlled("run", poison, stages=stages, evaluate_every=None)
    runner.run()
    names = [*OF_THE_RUN, *(f"{group}.{name}" for group in ("default", "head") for name in OF_A_GROUP)]
    assert controller.policy.sizes == (2 * len(names), 2)
    seen = []
    for observation in controller.policy.observations:
        assert observation.abs().max() <= 1
        values, mask = observation.view(2, len(names)).tolist()
        assert all(value == 0 for value, known in zip(values, mask) if not known)
        seen.append({name: value for name, value, known in zip(names, values, mask) if known})
    row = rows(having="lr")[2]
    assert seen[0]["loss"] == pytest.approx(math.asinh(row["train/loss"]) / 5)
    norms = [10 ** (10 * seen[0][f"{group}.gradient_norm"]) for group in ("default", "head")]
    assert math.hypot(*norms) == pytest.approx(row["grad_norm"], rel=1e-4)
    assert (seen[0]["progress"], seen[0]["head.beta1"]) == pytest.approx((3 / 7, 0.9))
    assert "head.momentum" not in seen[0]
    assert (seen[1]["applied"], "loss" in seen[1], "head.weight_norm" in seen[1]) == (0, False, True)
    assert not any(name.startswith("head.") for name in seen[2])


def test_bad_actions_are_refused():
    with pytest.raises(ConfigError, match="Did you mean lr_scale"):
        Controller(Counting(), {"lr_scal": [0, 1]})
    with pytest.raises(RunError, match="from 0 to 100"):
        classifying("wide", callbacks=[Controller(Counting(), {"lr_scale": [1, 1000]})]).run()
    with pytest.raises(RunError, match="returned 2 actions, but controls lr_scale"):
        classifying("many", callbacks=[Controller(Counting(), {"lr_scale": [0, 1]})]).run()
