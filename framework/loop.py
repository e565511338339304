"""The training loop.

To follow a step, read `Loop.train_stage` here, then `engine/train_step.py`, then `parallel/strategy.py`.
"""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import CheckpointStore, after_roll_back, open_checkpoint
from framework.compat.pytorch import is_compiled
from framework.core.directives import Actions
from framework.core.errors import RunError, require
from framework.core.timeline import Intervals, clock_seconds
from framework.engine.build import Experiment, build_evaluator
from framework.engine.callback_list import CallbackList
from framework.engine.checkpoint_parts import CallbackTensors, Identity, ModelPart, OptimizerPart
from framework.engine.checkpointer import Checkpointer, Parts
from framework.engine.counters import Counters
from framework.engine.directives import Directives
from framework.engine.evaluator import EvalSetup
from framework.engine.events import CheckpointSaved, Evaluated, MetricsLogged, RunEnd, RunStart
from framework.engine.hyperparameters import LiveHyperparameters
from framework.engine.metric_logger import MetricLogger
from framework.engine.requests import Requests
from framework.engine.session import Session
from framework.engine.settings import Settings, by_name
from framework.engine.stages import Stages
from framework.engine.train_step import StepOutcome, TrainStep
from framework.engine.view import Progress, RunView
from framework.engine.weights import choose_checkpoint, export_weights, load_scored_weights
from framework.rundir.result import Result
from framework.terminal.progress import ProgressDisplay, describe_plan

log = logging.getLogger(__name__)


class Loop:
    """Builds the parts of a training run, and calls them in order. What changes as the run goes is all in the parts.

    All ranks call the same methods at the same steps, so any of them may run a collective.
    """

    def __init__(
        self,
        settings: Settings,
        session: Session,
        experiment: Experiment,
        saved: Checkpoint | None,
        pause_at: int | None,
    ):
        self.settings = settings
        self.session = session
        self.experiment = experiment
        self.resumed = saved is not None
        self.gc_interval = settings.gc.interval
        world = self.world = session.world
        run_dir = self.run_dir = session.run_dir
        strategy = experiment.strategy
        catalog = experiment.catalog
        callbacks = by_name(settings.callbacks)
        self.averaging = next((name for name, each in callbacks.items() if getattr(each, "averages_weights", 0)), None)

        self.loss_scale = settings.precision.loss_scale(world.device)
        self.counters = Counters(
            settings.max_non_finite, loss_scaled=self.loss_scale is not None, reports_loss=strategy.reports_loss
        )
        self.stages = Stages(
            configs=experiment.stages,
            strategy=strategy,
            catalog=catalog,
            counters=self.counters,
            accumulation=settings.accumulation,
            objective=experiment.objective,
            evaluate_every=settings.evaluate_every,
            seed=settings.seed,
        )
        self.stages.start(saved.shared()["progress"]["stage"] if saved else 0)
        self.hyperparameters = LiveHyperparameters(
            stage=self.stages.current,
            strategy=strategy,
            catalog=catalog,
            configured_accumulation=settings.accumulation,
            configured_clip_norm=getattr(settings.clipping, "max_norm", None),
            bounds=settings.bounds,
        )
        self.logger = MetricLogger(run_dir.metrics, by_name(settings.trackers).values())
        self.evaluator = build_evaluator(settings, experiment, callbacks[self.averaging] if self.averaging else None)
        self.store = CheckpointStore(run_dir, world, strategy.owns, settings.checkpoint_keep)
        self.checkpointer = Checkpointer(self.store, catalog)
        purpose = settings.invocation.digest or str([stage.duration for stage in experiment.stages])
        self.directives = Directives(self.hyperparameters, catalog, self.counters, self.store, purpose)
        self.callbacks = CallbackList(callbacks, self.build_view(), self.counters, self.directives, self.logger)
        self.intervals = {
            "log": settings.log_every,
            "evaluate": settings.evaluate_every,
            "save": settings.checkpoint_every,
        }
        self.requests = Requests(
            run_dir=run_dir,
            world=world,
            counters=self.counters,
            directives=self.directives,
            store=self.store,
            deadline=session.began + (clock_seconds(settings.time_limit) or math.inf),
            pause_at=pause_at,
            timers={name: seconds for name, every in self.intervals.items() if (seconds := clock_seconds(every))},
        )
        self.display = ProgressDisplay(self.counters)
        if saved:
            self.resume(saved)
        self.stages.current.loader.open()

    def train(self) -> Result:
        """Run all stages from where the run stands, and end it."""
        self.evaluator.check_objective(self.eval_setup())
        with ExitStack() as stack:
            stack.enter_context(closing(self.store))
            stack.callback(lambda: self.stages.current.loader.close())
            self.session.begin(self.counters, self.logger, self.evaluator)
            self.store.set_aside_after(self.counters.step)
            self.show_stage()
            stack.enter_context(closing(self.callbacks))
            with self.display.shown(self.world.is_rank0):
                self.callbacks.emit(RunStart, resumed=self.resumed)
                self.before_first_step()
                with self.settings.gc.training():
                    self.train_stage()
                    while not (self.run_is_over() or self.requests.interrupted):
                        self.next_stage()
                        self.train_stage()
                self.store.wait()
            if self.run_is_over():
                status = "stopped" if self.directives.stop_reason else "completed"
                reason = self.directives.stop_reason
                tested = self.export_and_test()
            else:
                status = "interrupted"
                reason = self.requests.interrupted
                tested = None
            self.callbacks.emit(RunEnd, status=status)
        # The result comes last, because a finished one vouches for what callbacks write as they close.
        return self.session.end(status, reason, tested)

    def before_first_step(self) -> None:
        """Do what has been asked for at the step that the run starts from."""
        self.requests.apply_scheduled()
        actions = self.take_directives()
        self.after_step(replace(actions, save=False) if self.resumed else actions)  # That step has its checkpoint.

    def train_stage(self) -> None:
        """Step until the current stage is over, or the run is interrupted."""
        train_step = self.build_train_step()
        intervals = Intervals(self.stages.current.timeline, **self.intervals)
        while not (self.stage_is_over() or self.requests.interrupted):
            outcome = self.step(train_step)
            self.requests.poll(outcome.requests_pending)
            if self.directives.pending is not None or intervals.any_due():
                self.after_step(intervals.take_due() | self.take_directives())
                intervals.follow_duration()

    def step(self, train_step: TrainStep) -> StepOutcome:
        """Train on the next batch, and count it."""
        stage = self.stages.current
        began = time.perf_counter()
        batch = stage.loader.fetch()
        fetch_seconds = time.perf_counter() - began
        outcome = train_step.run(batch)
        if outcome.error is not None:
            self.save_last_completed_step()
            raise outcome.error
        stage.loader.advance(outcome.batch)
        self.counters.count_step(outcome.batch.size, fetch_seconds)
        stage.learning_rates.end_step(ends_epoch=outcome.batch.last)
        if self.callbacks.listening:
            self.callbacks.end_step()
        if self.gc_interval and self.counters.step % self.gc_interval == 0:
            self.settings.gc.after_step(self.counters.step)
        return outcome

    def take_directives(self) -> Actions:
        """Take what callbacks and control requests have asked for.

        A roll-back is made at once, so that diverged weights are neither scored nor saved. But weights that have been
        scored may be the best, so then it is left in the actions, to follow the save.
        """
        step = self.counters.step
        actions = self.directives.drain()
        self.checkpointer.pin(step, actions.pin_for)
        if actions.roll_back is None or self.evaluator.evaluated_at == step:
            return actions
        self.roll_back(actions.roll_back)
        return replace(actions, roll_back=None)

    def after_step(self, actions: Actions) -> None:
        """Log, evaluate, save and roll back, in that order.

        Each of these can lead a callback to ask for a later one, or to end the stage. `end_stage` then does the rest.
        """
        if actions.log and not self.stage_is_over():
            actions |= self.log()
        if actions.evaluate and not self.stage_is_over():
            actions |= self.evaluate()
        if actions.save and not self.stage_is_over():
            self.save(actions.roll_back)
        if self.stage_is_over():
            actions = self.end_stage(actions)
        if actions.roll_back is not None:
            self.roll_back(actions.roll_back)
        self.requests.reply(self.status)

    def end_stage(self, actions: Actions) -> Actions:
        """A stage's last step is logged, evaluated and saved, unless it was before this start."""
        step = self.counters.step
        stopped = self.directives.stop_reason is not None
        done_before = step == self.logger.logged_at == self.evaluator.evaluated_at == self.checkpointer.saved_step
        actions |= self.take_directives() | self.log()
        if not self.counters.updates and not stopped:
            raise RunError(f"All {self.counters.skipped} updates were skipped, so nothing was trained.")
        if step > 0 or actions.evaluate:  # A run that is stopped before its first step is not scored unasked.
            actions |= self.evaluate()
        if stopped or not done_before:
            self.save(actions.roll_back)
        return actions

    def stage_is_over(self) -> bool:
        """Whether the current stage has reached its length, or the run was asked to stop."""
        return self.directives.stop_reason is not None or self.stages.current.timeline.finished

    def run_is_over(self) -> bool:
        """Whether the last stage has reached its length, or the run was asked to stop."""
        return self.directives.stop_reason is not None or (self.stages.in_last and self.stage_is_over())

    def next_stage(self) -> None:
        """Go from a finished stage to the one after it."""
        validated_on = self.stages.current.data.val
        self.stages.advance()
        self.hyperparameters.enter_stage(self.stages.current)
        if self.stages.current.data.val is not validated_on:
            self.evaluator.forget_best()
        self.show_stage()

    def log(self) -> Actions:
        """Write this step's row of training metrics, unless it has one. Returns what callbacks ask for."""
        counters = self.counters
        if self.logger.logged_at == counters.step:
            return Actions()
        stage = self.stages.current
        rates = stage.learning_rates.last
        row = counters.take_training_metrics(self.world)
        row |= {"lr": rates[0], "grad_norm": counters.last_step.grad_norm}
        if len(set(rates)) > 1:
            row |= {f"lr/{group.name}": rate for group, rate in zip(stage.optimizers.groups, rates)}
        row["epoch"] = stage.loader.epochs_done
        if self.loss_scale:
            row["loss_scale"] = float(self.loss_scale.value)
        if counters.skipped:
            row["skipped"] = counters.skipped
        self.logger.log_training(counters.step, row)
        self.display.show_training(row)
        self.callbacks.emit(MetricsLogged, metrics=row)
        return self.take_directives()

    def evaluate(self) -> Actions:
        """Validate at this step, unless that has been done. Returns what callbacks ask for, and a save of a best."""
        step = self.counters.step
        if self.evaluator.evaluated_at == step:
            return Actions()
        objective = self.experiment.objective
        actions = self.log() if objective.metric.startswith("train/") else Actions()
        trained = self.counters.updates > 0
        with self.counters.timing("evaluating"):
            metrics = self.evaluator.validate(self.eval_setup(), step)
        self.logger.log_scores(step, metrics, "val")
        is_best = self.evaluator.update_best(self.logger.latest, step, trained=trained)
        self.display.show_evaluation(metrics, is_best)
        score = self.logger.latest.get(objective.metric)
        if score is not None and (scheduler := self.stages.current.learning_rates.driver):
            scheduler.observe(score)
        self.callbacks.emit(Evaluated, metrics=metrics, score=score, best=is_best)
        return actions | Actions(save=is_best) | self.take_directives()

    def save(self, roll_back: int | None = None) -> None:
        """Start writing this step's checkpoint, which records the roll-back that will follow it, if any.

        What callbacks ask for once it is written stays with the directives until the next step.
        """
        step = self.counters.step
        best = self.evaluator.best
        self.logger.flush()
        with self.counters.timing("saving"):
            self.checkpointer.save(step, self.parts(), best_step=best["step"] if best else None, roll_back=roll_back)
        if self.callbacks.handles(CheckpointSaved):
            self.store.wait()
            self.callbacks.emit(CheckpointSaved, path=self.run_dir.checkpoint(step))

    def save_last_completed_step(self) -> None:
        """Save before the run fails. A failure to do so must not hide the first one."""
        if self.checkpointer.saved_step == self.counters.step:
            return
        try:
            self.save()
            self.store.wait()
            log.info("Saved step %d, the last one completed.", self.counters.step)
        except RunError as error:
            log.warning("The last completed step could not be saved. %s", error)

    def roll_back(self, step: int) -> None:
        """Return to the weights of this step's checkpoint."""
        self.store.wait()
        checkpoint = open_checkpoint(self.run_dir.checkpoint(step), self.world)
        self.checkpointer.restore(checkpoint, self.learned_parts())
        self.counters.forgive_non_finite()

    def resume(self, saved: Checkpoint) -> None:
        """Put the whole run where a checkpoint left it."""
        self.checkpointer.restore(saved, self.parts())
        self.directives.add(Actions(roll_back=self.checkpointer.roll_back_after))
        stage = self.stages.current
        timeline = stage.timeline
        # The last step may go past the end by a part of itself, and a step of tokens by any amount.
        overshoot = timeline.position(timeline.total.counter) - timeline.end
        require(
            timeline.total.counter == "tokens" or overshoot < stage.learning_rates.pace,
            f"duration={stage.duration} ends before step {self.counters.step}, where the run already is.",
        )

    def parts(self) -> Parts:
        """All that a checkpoint holds, in the order in which it is restored. New state is one more entry."""
        stage = self.stages.current
        had_source = self.settings.source is not None
        return {
            "identity": Identity(self.settings.seed, stage.data, had_source, self.experiment.characters),
            **self.learned_parts(),
            "counters": self.counters,
            "loader": stage.loader,
            "stages": self.stages,
            "logger": self.logger,
            "evaluator": self.evaluator,
            "directives": self.directives,
            "requests": self.requests,
            "checkpointer": self.checkpointer,
            "loss_scale": self.loss_scale,
            "callbacks": self.callbacks,
            "hyperparameters": self.hyperparameters,
            "learning_rates": stage.learning_rates,
        }

    def learned_parts(self) -> Parts:
        """The weights, and what was learnt alongside them. A roll-back restores only these."""
        omitted = self.stages.always_frozen() if self.settings.checkpoint_trainable_only else []
        averaged_by = self.averaging and f"callback-{self.averaging}"
        return {
            "model": ModelPart(self.experiment.strategy.model, omitted, averaged_by),
            "optimizer": OptimizerPart(self.stages.current.optimizers),
            **{
                f"callback-{name}": CallbackTensors(callback)
                for name, callback in self.callbacks.by_name.items()
                if hasattr(callback, "parameter_state")
            },
        }

    def export_and_test(self) -> str | None:
        """Export the final weights, score any test sets, and say which weights those were scored with."""
        model = self.experiment.strategy.model
        last = Checkpoint(self.run_dir.checkpoint(self.counters.step), self.world.device)
        final = after_roll_back(last, self.run_dir, self.world)
        self.world.broadcast_from_rank0(lambda: export_weights(model, final, self.run_dir.weights, self.settings))
        tested = None
        if self.stages.current.data.named("test"):
            chosen, tested = choose_checkpoint(self.run_dir, self.settings.checkpoint_use, self.world)
            load_scored_weights(model, chosen)
            self.logger.log_scores(self.counters.step, self.evaluator.score(self.eval_setup(), "test"))
        if tested or final.shared()["averaged"]:
            load_scored_weights(model, final)
        return tested

    def build_train_step(self) -> TrainStep:
        """Build the step of the current stage."""
        return TrainStep(
            stage=self.stages.current,
            strategy=self.experiment.strategy,
            catalog=self.experiment.catalog,
            counters=self.counters,
            callbacks=self.callbacks,
            hyperparameters=self.hyperparameters,
            precision=self.settings.precision,
            loss_scale=self.loss_scale,
            clipping=self.settings.clipping,
            step_function=self.settings.step,
            seed=self.settings.seed,
            check_requests=self.requests.check_locally,
        )

    def eval_setup(self) -> EvalSetup:
        """What the current stage evaluates."""
        stage = self.stages.current
        return EvalSetup(stage.task, stage.data, stage.loader.split)

    def build_view(self) -> RunView:
        """Build what callbacks see of the run."""
        settings = self.settings
        strategy = self.experiment.strategy
        return RunView(
            progress=Progress(self.counters, self.stages),
            catalog=self.experiment.catalog,
            objective=self.experiment.objective,
            validates=bool(self.experiment.stages[-1].data.named("val")),
            evaluate_every=settings.evaluate_every,
            max_non_finite=settings.max_non_finite,
            loss_scaled=self.loss_scale is not None,
            compiled=bool(settings.compile) or any(map(is_compiled, strategy.model.modules())),
            has_step_function=settings.step is not None,
            _run_dir=self.run_dir,
            _strategy=strategy,
            _stages=self.stages,
            _hyperparameters=self.hyperparameters,
            _logger=self.logger,
        )

    def status(self) -> dict[str, Any]:
        """What `python -m framework.control` is told about the run."""
        done = self.stages.current.timeline.fraction
        changes = self.hyperparameters.changes
        return {"done": done, "metrics": self.logger.latest, "best": self.evaluator.best, "live": changes}

    def show_stage(self) -> None:
        """Say what is about to happen, and have the progress bar follow the current stage."""
        stage = self.stages.current
        plan = describe_plan(
            step=self.counters.step,
            stage_names=list(self.settings.stages),
            stage=stage.number,
            strategy=self.experiment.strategy,
            catalog=self.experiment.catalog,
            optimizers=stage.optimizers.members,
            precision=self.settings.precision,
            split=stage.loader.split,
            timeline=stage.timeline,
            source=self.experiment.source,
            directory=self.run_dir.path,
        )
        log.info("%s", plan)
        self.display.follow(stage.timeline)
