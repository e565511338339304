import pytest
import torch
import torch.nn.functional as F

from framework import RunError, Stage
from framework.callbacks import EarlyStopping
from tests.engine.scripted_callbacks import calling, interrupt_at
from tests.jobs import classifying


def scored(scores, *callbacks, **settings):
    """A job whose validation loss after step n is `scores[n - 1]`."""
    steps = []

    def task(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss if model.training else torch.tensor(float(scores[steps[-1] - 1]))

    callbacks = [calling("on_step_done", lambda event: steps.append(event.step)), *callbacks]
    return classifying(task=task, callbacks=callbacks, evaluate_every=1, duration=len(scores), **settings).run()


@pytest.mark.parametrize("interrupted", [0, 3, 5])
def test_early_stopping_counts_evaluations_without_enough_gain_across_a_resume(interrupted):
    scores = [5, 6, 4, 3.95, float("nan"), 4.2, 1, 1]
    if interrupted:
        assert scored(scores, EarlyStopping(3, 0.1), interrupt_at(interrupted)).status == "interrupted"
    outcome = scored(scores, EarlyStopping(3, 0.1))
    assert (outcome.status, outcome.step, outcome.best["step"], outcome.exit_status) == ("stopped", 6, 4, 0)


def test_early_stopping_watches_only_the_last_stage():
    assert scored([1, 2, 3, 9, 8, 9, 9, 9, 9], EarlyStopping(2), stages={"a": Stage(3), "b": Stage(6)}).step == 7


def test_early_stopping_needs_something_to_watch():
    with pytest.raises(RunError, match=r"data\.val is not set"):
        classifying(data={"val": None}, callbacks=[EarlyStopping()]).run()
