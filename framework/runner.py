"""`Runner`: training, evaluation and prediction from Python. The command line builds one too."""

import inspect
import logging
from dataclasses import replace

from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import after_roll_back, newest_intact, open_checkpoint, recover_replaced
from framework.core.errors import require, require_count
from framework.distributed.signals import interruption
from framework.engine.build import Experiment, build_evaluator, build_experiment, left_as_given
from framework.engine.counters import Counters
from framework.engine.evaluator import EvalSetup, Evaluator
from framework.engine.metric_logger import MetricLogger
from framework.engine.predict import ModelOutputs, datasets_to_predict, write_predictions
from framework.engine.session import Session, open_session
from framework.engine.settings import Settings, by_name
from framework.engine.stages import split_among
from framework.engine.weights import load_scored_weights
from framework.loop import Loop
from framework.rundir.result import Result
from framework.terminal.console import console, summary

log = logging.getLogger(__name__)


class Runner(Settings):
    """Trains, evaluates or predicts with ordinary objects. It needs no Hydra, so it suits scripts and notebooks.

    Example:
        data = Data(train_set, val_set, batch_size=32)
        result = Runner(model, Supervised(nn.CrossEntropyLoss()), data, duration="3epochs").run()
    """

    def run(self, pause_at: int | None = None) -> Result:
        """Train, or continue the run that the directory holds. Afterwards the model has the final weights.

        Args:
            pause_at: A step after which to save and return, with the status `interrupted`. The schedule keeps its
                whole length, so a later call ends exactly as a run that never paused.

        Raises:
            ConfigError: A setting is wrong, and nothing was trained.
            RunError: The run failed for a cause that the message explains. Your own exceptions pass through.
        """
        if pause_at is not None:
            require_count("pause_at", pause_at)
        with open_session(self) as session:
            saved, finished = _read_directory(session, self.invocation.rewind)
            experiment = build_experiment(self, session.world, session.run_dir, saved)
            with left_as_given(self, experiment.catalog):
                loop = Loop(self, session, experiment, saved, pause_at)
                if finished and saved and saved.step == finished.step and loop.run_is_over():
                    return self._already_finished(finished, saved, experiment, session)
                return loop.train()

    def _already_finished(self, result: Result, saved: Checkpoint, experiment: Experiment, session: Session) -> Result:
        changed = ", ".join(self.invocation.material)
        advice = "Raise duration, or use a new directory."
        require(not changed, f"{result.directory} is finished, so {changed} can have no effect. {advice}")
        load_scored_weights(experiment.strategy.model, after_roll_back(saved, session.run_dir, session.world))
        if session.world.is_rank0:
            console.print(f"{result.directory} is already finished, so nothing was trained. {advice}")
            console.print(summary(result))
        return result

    def evaluate(self) -> Result:
        """Score the model, or the weights in `source`, on the validation and test sets."""
        with open_session(self) as session, interruption.at_once():
            experiment, evaluator, setup = self._build_without_training(session)
            require(setup.data.named("val") or setup.data.named("test"), "mode=evaluate needs data.val or data.test.")
            logger = MetricLogger(session.run_dir.metrics, by_name(self.trackers).values())
            session.begin(Counters(self.max_non_finite), logger, evaluator)
            logger.log_scores(0, evaluator.score(setup, "val") | evaluator.score(setup, "test"))
            return session.end("completed", weights=experiment.source)

    def write_predictions(self) -> Result:
        """Write the output for each example of the `predict`, `test` or `val` sets to the folder `predictions`."""
        with open_session(self) as session, interruption.at_once():
            experiment, evaluator, setup = self._build_without_training(session)
            setup = replace(setup, task=self.predict or ModelOutputs(setup.task))
            datasets = datasets_to_predict(setup.data)
            logger = MetricLogger(session.run_dir.metrics, by_name(self.trackers).values())
            session.begin(Counters(self.max_non_finite), logger, evaluator)
            count = write_predictions(evaluator, experiment.strategy, setup, datasets, session.run_dir.predictions)
            log.info("Wrote the outputs for %s examples to %s", f"{count:,}", session.run_dir.predictions)
            return session.end("completed", weights=experiment.source)

    def _build_without_training(self, session: Session) -> tuple[Experiment, Evaluator, EvalSetup]:
        run_dir = session.run_dir
        require(
            not run_dir.checkpoints.exists(),
            f"{run_dir.path} holds a training run. Give it as source, and use another directory.",
        )
        experiment = build_experiment(self, session.world, run_dir)
        stage = experiment.stages[-1]
        split = split_among(experiment.strategy, stage.data.batch_size, self.accumulation)
        return experiment, build_evaluator(self, experiment), EvalSetup(stage.task, stage.data, split)


# The arguments are explained where they are declared. This makes `help(Runner)` show them too.
Runner.__doc__ = f"{inspect.getdoc(Runner)}\n\n{inspect.getdoc(Settings)}"


def _read_directory(session: Session, rewind: int | None) -> tuple[Checkpoint | None, Result | None]:
    """The checkpoint to go on from, and the result of an earlier start if that finished the run."""
    world = session.world
    run_dir = session.run_dir
    world.broadcast_from_rank0(lambda: recover_replaced(run_dir))
    earlier = world.broadcast_from_rank0(run_dir.read_result)
    if rewind is not None:
        return open_checkpoint(run_dir.checkpoint(rewind), world), None
    saved = newest_intact(run_dir, world)
    finished = earlier if earlier and earlier.finished else None
    require(saved or not finished, f"{run_dir.path} is finished, and has no checkpoint to go on from.")
    return saved, finished
