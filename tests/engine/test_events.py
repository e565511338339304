import pytest
import torch

from framework import Callback, ConfigError, Histogram, RunError, Set, Skip
from framework.data import FixedAccumulation
from framework.engine.callback_list import check_callback
from framework.engine.events import HANDLERS
from framework.optim import FP16, ClipNorm
from framework.trackers import Tracker
from tests.engine.scripted_callbacks import at, calling
from tests.jobs import Tagger, assert_weights, classifying, plain_loop, rows, sequences, tagging
from tests.processes import on_ranks


class Everything:
    def __init__(self):
        self.seen = []
        for handler in HANDLERS:
            setattr(self, handler, self.see)

    def see(self, event):
        self.seen.append(event)
        if hasattr(event, "gradient"):
            event.gradient("0.weight").zero_()


def test_events_come_in_order_with_the_steps_identity():
    listener = Everything()
    classifying(duration=5, callbacks=[listener], accumulation=FixedAccumulation(2), evaluate_every=None).run()
    seen = [(type(event).__name__, event.step, event.microbatch) for event in listener.seen]
    expected = [("RunStart", 0, None)]
    for step in range(1, 6):
        expected += [(name, step, part) for part in (0, 1) for name in ("BatchReady", "LossComputed", "BackwardDone")]
        expected += [
            (name, step, None) for name in ("GradientsUnscaled", "GradientsClipped", "UpdateStarting", "StepDone")
        ]
    assert seen == expected + [(name, 5, None) for name in ("MetricsLogged", "Evaluated", "CheckpointSaved", "RunEnd")]
    done = [event for event in listener.seen if type(event).__name__ == "StepDone"]
    assert [(each.epoch, each.updates, each.microbatches) for each in done[3:]] == [(0, 4, 2), (1, 5, 2)]
    assert done[0].catalog["4.weight"].shape == (3, 8)
    assert isinstance(done[0].optimizer, torch.optim.AdamW)


@pytest.mark.parametrize("options", [{}, {"precision": FP16()}], ids=["fp32", "fp16"])
def test_listening_changes_no_bit(options):
    classifying("plain", **options).run()
    classifying("heard", callbacks=[Everything()], **options).run()
    assert_weights("heard", "plain")


def test_events_show_the_true_gradient_and_loss_on_every_rank():
    examples = sequences(26)
    model, expected = plain_loop(Tagger, examples, 13, 2, max_norm=0.1)

    def train():
        seen = {}
        callbacks = [
            calling("on_gradients_clipped", lambda event: seen.update(gradient=event.gradient("head.weight"))),
            calling("on_step_done", lambda event: seen.update(loss=event.loss, norm=event.grad_norm, rank=event.rank)),
        ]
        tagging(examples, 13, 2, callbacks=callbacks, clipping=ClipNorm(0.1), accumulation=FixedAccumulation(2)).run()
        return seen

    for rank, seen in enumerate(on_ranks(3, train)):
        torch.testing.assert_close(seen.pop("gradient"), model.head.weight.grad, rtol=0, atol=1e-12)
        assert seen == pytest.approx(
            {"loss": expected[1]["train/loss"], "norm": expected[1]["grad_norm"], "rank": rank}
        )


def test_listen_every_thins_out_only_the_events_inside_steps():
    sparse = Everything()
    sparse.listen_every = 5
    classifying(callbacks=[sparse, Everything()], log_every=3).run()
    steps = {kind: [each.step for each in sparse.seen if isinstance(each, HANDLERS[kind])] for kind in HANDLERS}
    assert steps["on_batch_ready"] == steps["on_step_done"] == [5, 10]
    assert steps["on_metrics_logged"] == [3, 6, 9, 12]


def test_logged_values_reach_the_file_and_histograms_the_trackers():
    class Histograms(Tracker):
        def histograms(self, step, values):
            received[step] = values

    received, histogram = {}, Histogram([0, 1], [3])
    note = calling("on_batch_ready", lambda event: event.log({"mine": torch.tensor(event.step / 2), "h": histogram}))
    classifying(duration=2, callbacks=[note], trackers=[Histograms()]).run()
    assert rows(having="mine") == [{"step": 1, "mine": 0.5}, {"step": 2, "mine": 1.0}]
    assert received == {1: {"h": histogram}, 2: {"h": histogram}}


def test_a_misspelt_handler_is_refused():
    with pytest.raises(ConfigError, match=r"on_step_don\b.*Did you mean on_step_done"):
        classifying(callbacks=[at("on_step_don", {})]).run()
    with pytest.raises(ConfigError, match="handles no event"):
        classifying(callbacks=[object()]).run()


def test_an_answer_must_be_a_directive():
    with pytest.raises(RunError, match="mine returned True, which is not a directive"):
        classifying(callbacks={"mine": at("on_step_done", {2: True})}).run()


def test_a_subclass_of_callback_is_sent_only_the_events_that_it_overrides():
    class AtEvaluations(Callback):
        def on_evaluated(self, event):
            steps.append(event.step)

    class Nothing(Callback):
        pass

    steps = []
    assert check_callback("mine", AtEvaluations) == check_callback("mine", AtEvaluations()) == ["on_evaluated"]
    classifying(callbacks=[AtEvaluations()], evaluate_every=6).run()
    assert steps == [6, 12]
    with pytest.raises(ConfigError, match="handles no event"):
        classifying("other", callbacks=[Nothing()]).run()


def test_the_view_of_the_run_is_live_and_cannot_be_written():
    seen = []
    script = at("on_gradients_unscaled", {2: Skip("odd"), 3: Set("batch_size", 4, "smaller")})
    classifying(callbacks=[script, calling("on_run_start", seen.append)], duration=5, log_every=1).run()
    run = seen[0].run
    progress = run.progress
    assert (progress.step, progress.updates, progress.skipped, progress.examples, progress.fraction) == (5, 4, 1, 30, 1)
    assert (run.batch_size, run.learning_rates, run.checkpoint_steps[-1]) == (4, {"default": 0.01}, 5)
    assert run.metrics["train/loss"] == rows(having="train/loss")[-1]["train/loss"]
    for owner, name in [(run, "batch_size"), (run, "objective"), (progress, "step")]:
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)
    for mapping in (run.metrics, run.changes, run.bounds, progress.seconds):
        with pytest.raises(TypeError):
            mapping["new"] = 1
