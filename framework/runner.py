"""The order of the loop."""

import logging
from contextlib import ExitStack, closing

from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import CheckpointStore, newest_intact, open_checkpoint, path_of, recover
from framework.core.errors import RunError, require
from framework.core.events import CheckpointSaved, Evaluated, RunEnd, RunStart
from framework.core.timeline import Interval
from framework.distributed.signals import interruption
from framework.engine import evaluation
from framework.engine.build import build, next_stage
from framework.engine.outside import Outside
from framework.engine.plan import plan
from framework.engine.run import Run
from framework.engine.session import Session, session
from framework.engine.settings import Settings
from framework.engine.state import capture, restore_learning
from framework.engine.steering import Steering
from framework.engine.update import Update
from framework.engine.weights import choose, export_weights, load_evaluated
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import console, summary
from framework.terminal.progress import ProgressDisplay

log = logging.getLogger(__name__)


class Runner(Settings):
    """`Runner(model, task, Data(train, val), duration="3epochs").run()`. See `Settings` for the rest."""

    def run(self) -> Result:
        """Train, or continue what the directory holds. A failure raises."""
        with session(self) as start:
            folder, world = start.directory / "checkpoints", start.world
            world.broadcast_from_rank0(lambda: recover(folder))
            rewind = self.invocation.rewind
            saved = newest_intact(folder, world) if rewind is None else open_checkpoint(path_of(folder, rewind), world)
            earlier = world.broadcast_from_rank0(lambda: RunDir(start.directory).read_result())
            done = earlier if earlier and earlier.finished and rewind is None else None
            require(saved or not done, f"{start.directory} is finished, and has no checkpoint to go on from.")
            run = build(self, world, start.directory, saved)
            if done and saved and saved.step == done.step and _is_over(run):
                changed, advice = ", ".join(self.invocation.material), "Raise duration, or use a new directory."
                require(not changed, f"{start.directory} is finished, so {changed} can have no effect. {advice}")
                load_evaluated(run, saved)
                if world.is_rank0:
                    console.print(f"{start.directory} is already finished, so nothing was trained. {advice}")
                    console.print(summary(done))
                return done
            return Loop(run, start).train()

    def evaluate(self) -> Result:
        """Score the model, or `source`, on the validation and test sets."""
        with session(self) as start, interruption.at_once():
            run = _without_training(self, start)
            require(run.data.named("val") or run.data.named("test"), "mode=evaluate needs data.val or data.test.")
            start.begin(run)
            run.latest = evaluation.evaluate(run, "val") | evaluation.evaluate(run, "test")
            run.logbook.write(0, run.latest)
            return start.end("completed", weights=run.loaded)

    def write_predictions(self) -> Result:
        with session(self) as start, interruption.at_once():
            run = _without_training(self, start)
            datasets = evaluation.prediction_sets(run)
            start.begin(run)
            count = evaluation.predict(run, datasets, start.directory / "predictions")
            log.info("Wrote the outputs for %s examples to %s", f"{count:,}", start.directory / "predictions")
            return start.end("completed", weights=run.loaded)


def _without_training(settings: Settings, start: Session) -> Run:
    trained = (start.directory / "checkpoints").exists()
    require(not trained, f"{start.directory} holds a training run. Give it as source, and use another directory.")
    return build(settings, start.world, start.directory, train=False)


def _is_over(run: Run) -> bool:
    return bool(run.stopped) or (run.timeline.finished and run.progress.stage == len(run.stages) - 1)


class Loop:
    def __init__(self, run: Run, start: Session):
        self.run, self.start = run, start
        self.checkpoints = CheckpointStore(
            run.directory / "checkpoints", run.world, run.layout.owns, run.settings.checkpoint_keep
        )
        self.steering = Steering(run, self.checkpoints)
        self.outside = Outside(run, self.steering, self.checkpoints, start.began)
        self.update = Update(run, self.steering, self.outside.has_news if run.world.size > 1 else bool)
        self.unsaved = False

    def train(self) -> Result:
        run = self.run
        if run.best is None:
            evaluation.check_objective(run)
        with ExitStack() as stack:
            stack.enter_context(closing(self.checkpoints))
            stack.callback(lambda: run.feed.close())
            self.start.begin(run)
            run.world.broadcast_from_rank0(lambda: self.checkpoints.clear_after(run.progress.step))
            log.info("%s", plan(run))
            self.display = stack.enter_context(closing(ProgressDisplay(run.timeline, run.world.is_rank0)))
            run.logbook.show = self.display.trained
            stack.enter_context(closing(run.listeners))
            run.listeners.emit(RunStart)
            with run.settings.gc.training():
                self.train_stage()
                while not (_is_over(run) or self.outside.interrupted):
                    next_stage(run)
                    log.info("%s", plan(run))
                    self.display.follow(run.timeline)
                    self.train_stage()
            self.checkpoints.wait()
            self.display.close()
            ending = self.finish()
        return self.start.end(*ending)  # last, because a finished result vouches for what callbacks write on closing

    def train_stage(self) -> None:
        run, outside = self.run, self.outside
        self.lay_out_intervals()
        self.steering.after_step()
        outside.replay()
        while not (run.timeline.finished or run.stopped):
            self.step()
            due = self.due()
            if run.timeline.finished or run.stopped:
                break
            if due or self.steering.pending:
                self.attend(due)
            if outside.interrupted and not run.stopped:  # only save, so that it leaves no trace in the result
                if self.unsaved:
                    self.save()
                outside.answer()
                return
            outside.answer()
        self.conclude()
        if not (run.timeline.finished or run.stopped):  # a callback has just made the run longer
            self.train_stage()

    def step(self) -> None:
        run = self.run
        try:
            batch = self.update.step()
        except Exception:
            if self.update.intact and self.unsaved:
                self.save_what_was_done()
            raise
        run.logbook.finish_row()
        run.feed.consumed(batch)
        run.progress.step += 1
        self.unsaved = True
        if self.needs_host or run.rates.needs_host:
            run.ledger.settle()
        if batch.last and run.rates.by_epoch:
            run.ledger.settle()
            run.rates.end_epoch()
        if run.listeners.now:
            run.listeners.end_step()
            self.steering.after_step()
        self.outside.replay()
        run.settings.gc.after_step(run.progress.step)

    def lay_out_intervals(self) -> None:
        run, settings = self.run, self.run.settings
        every = {"log": settings.log_every, "evaluate": settings.evaluate_every, "save": settings.checkpoint_every}
        self.intervals = {name: Interval(length, run.timeline) for name, length in every.items()}
        self.outside.clocks = {name: each for name, each in self.intervals.items() if each.counter == "seconds"}
        self.counted = [(name, each) for name, each in self.intervals.items() if each.counter != "seconds"]
        self.needs_host = "tokens" in {run.timeline.total.counter, *(each.counter for _, each in self.counted)}
        self.laid_out_for = run.timeline.total

    def due(self) -> set[str]:
        due = {name for name, interval in self.counted if interval.due()}
        if self.update.attention or (self.run.world.size == 1 and self.outside.has_news()):
            due |= self.outside.confer()
        for name in due:
            self.intervals[name].restart()
        if self.run.timeline.end != self.laid_out_for.amount:
            self.lay_out_intervals()
        return due

    def attend(self, due: set[str]) -> None:
        """What follows an update: logging, evaluation with best and patience, then saving."""
        steering = self.steering
        self.roll_back()
        if "log" in due:
            self.log()
        if "evaluate" in due or steering.evaluate:
            self.evaluate()
        self.roll_back()
        if ("save" in due or steering.save) and not self.run.stopped:
            self.save()

    def conclude(self) -> None:
        """The last step of a stage does everything."""
        run = self.run
        self.roll_back()
        if run.logged_at != run.progress.step:
            self.log()
        if not run.progress.updates and not run.stopped:
            raise RunError(f"All {run.progress.skipped} updates were skipped, so nothing was trained.")
        if run.evaluated_at != run.progress.step:
            self.evaluate()
        self.roll_back()
        if self.unsaved or run.stopped:
            self.save()
        self.outside.answer()

    def log(self) -> None:
        self.run.logbook.start_row()
        self.unsaved = True
        self.steering.after_step()

    def evaluate(self) -> None:
        run = self.run
        if run.objective.metric.startswith("train/") and run.logged_at != run.progress.step:
            self.log()
        run.logbook.finish_row()
        run.ledger.settle()
        with run.timing("evaluating"), evaluation.averaged_weights(run):
            values = evaluation.evaluate(run, "val")
        run.logbook.write(run.progress.step, values)
        run.latest = {key: value for key, value in run.latest.items() if not key.startswith("val/")} | values
        score, best = evaluation.judge(run)
        run.evaluated_at, self.unsaved = run.progress.step, True
        if values:
            self.display.evaluated(run.progress.step, values, best)
        if score is not None and run.rates.driven:
            run.rates.driven.observe(score)
        run.listeners.emit(Evaluated, metrics=values, score=score, best=best)
        self.steering.save |= best
        self.steering.after_step()
        self.steering.evaluate = False

    def save(self) -> None:
        run, steering, step = self.run, self.steering, self.run.progress.step
        run.ledger.settle()
        run.logbook.flush()
        run.kept |= dict.fromkeys(steering.keepers, step)
        weights = [entry.name for entry in run.catalog if entry.group]
        with run.timing("saving"):
            self.checkpoints.save(step, capture(run), run.protected(), weights, [run.logbook.path])
        self.unsaved, steering.save, steering.keepers = False, False, []
        if run.listeners.wants(CheckpointSaved):
            self.checkpoints.wait()
            run.listeners.emit(CheckpointSaved, path=path_of(self.checkpoints.directory, step))
            steering.after_step()

    def save_what_was_done(self) -> None:
        try:
            self.save()
            self.checkpoints.wait()
            log.info("Saved step %d, the last one completed.", self.run.progress.step)
        except RunError as error:
            log.warning("The last completed step could not be saved. %s", error)

    def roll_back(self) -> None:
        run, wish, self.steering.roll_back = self.run, self.steering.roll_back, None
        if wish:
            run.ledger.settle()
            self.checkpoints.wait()
            folder = self.checkpoints.directory
            saved = (
                newest_intact(folder, run.world)
                if wish.step is None
                else open_checkpoint(path_of(folder, wish.step), run.world)
            )
            assert saved is not None
            restore_learning(run, saved)
            run.ledger.non_finite, self.unsaved = 0, True

    def finish(self) -> tuple[str, str | None, str | None]:
        """Gives the status, its reason, and the weights that were tested."""
        run = self.run
        if not _is_over(run):
            run.listeners.emit(RunEnd, status="interrupted")
            return "interrupted", self.outside.interrupted, None
        final = Checkpoint(path_of(self.checkpoints.directory, run.progress.step), run.world.device)
        run.world.broadcast_from_rank0(lambda: export_weights(run, final))
        tested = None
        if run.data.named("test"):
            chosen, tested = choose(run.directory, run.settings.checkpoint_use, run.world)
            load_evaluated(run, chosen)
            values = evaluation.evaluate(run, "test")
            run.logbook.write(run.progress.step, values)
            run.latest |= values
        if tested or final.shared()["averaged"]:
            load_evaluated(run, final)
        status = "stopped" if run.stopped else "completed"
        run.listeners.emit(RunEnd, status=status)
        return status, run.stopped, tested
