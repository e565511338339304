"""Playing one case: an undisturbed run, and then the same one through its faults to its end."""

import gc
import pkgutil
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import deque
from contextlib import chdir, closing, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import yaml

import framework
from tests.campaign import faults
from tests.campaign.compare import assert_same, outcome, runs_in, status_of
from tests.campaign.moments import Gate
from tests.jobs import rows, saved_steps
from tests.toy import write_toy

_HANG = 90  # seconds; far below parallel.timeout, which must not be what ends a run
_STRAIGHT, _DISTURBED = faults.DISK / "straight", faults.DISK / "disturbed"
_OF_THE_DISK = ("full disk", "size limit")
# Any command may also get to its end, and must then have the undisturbed result.
_ENDINGS = {"SIGTERM": {75}, "SIGKILL": {1}, "full disk": {1}, "size limit": {1}}


@dataclass
class Report:
    case: object
    hits: list[tuple[str, str]] = field(default_factory=list)  # the kind and moment of each fault that landed
    story: list[str] = field(default_factory=list)
    problem: str | None = None


def warm_up():
    """Import here what every command would."""
    for module in pkgutil.walk_packages(framework.__path__, "framework."):
        if module.name.split(".")[1] != "experiments":
            with suppress(ImportError):  # an extra that is not installed
                import_module(module.name)
    for name in ("tests.campaign.parts", "tensorboard.plugins.hparams.plugin_data_pb2", "plotly.offline"):
        import_module(name)


def play(case):
    """In a process of its own, whose mounts and temporary folder it changes."""
    gc.freeze()
    report, outer = Report(case), tempfile.gettempdir()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), faults.small_disk() as mounted:
        tempfile.tempdir = folder
        try:
            _Trial(case, report, mounted).run()
        except Exception:
            kept = shutil.copytree(faults.DISK, tempfile.mkdtemp("", "campaign-", outer), dirs_exist_ok=True)
            report.problem = f"{traceback.format_exc()}The runs are kept in {kept}"
        finally:
            tempfile.tempdir = outer
    return report


class _Trial:
    def __init__(self, case, report, mounted):
        self.case, self.report, self.mounted = case, report, mounted
        self.draw, self.ahead = random.Random(case.name), deque(case.faults)
        self.damaged = set()

    def command_for(self, directory):
        place = f"hydra.{'sweep' if self.case.swept else 'run'}.dir={directory}"
        stored = directory / ("sweep.json" if self.case.swept else "config.yaml")
        if self.draw.random() < 0.5 and stored.exists():
            return [f"resume={directory}"]
        return [*self.case.swept, "experiment=case", "tracker=[tensorboard,csv]", *self.case.options, place]

    def run(self):
        write_toy(yaml.safe_dump(self.case.config, sort_keys=False), "case")
        with closing(Gate()) as gate:
            gate.start_counting()
            gate.start(*self.command_for(_STRAIGHT)).wait(0, _HANG)
            self.counts = gate.counts()
        assert all(self.counts.values()), f"a moment was never seen: {self.counts}"
        expected = outcome(_STRAIGHT)
        assert any(name.endswith("model.safetensors") for name in expected)
        while self.start() != 0:
            pass
        assert_same(_DISTURBED, expected)

    def start(self):
        """One command, with the next fault. Gives its exit status."""
        with closing(Gate()) as gate:
            fault = self.arm(gate)
            command, allowed, struck, kind, target = gate.start(*self.command_for(_DISTURBED)), {0}, None, None, None
            try:
                while fault:
                    command.until(lambda: gate.holds() or command.status is not None, _HANG)
                    if not gate.holds():
                        break
                    struck, (kind, target), fault = fault, *self.strike(command, gate, fault)
                    if kind == "SIGKILL" and target in ("parent", "group"):
                        allowed.add(-signal.SIGKILL)
                    elif kind and (kind, target) != ("SIGTERM", "worker"):
                        allowed |= _ENDINGS[kind]
            finally:
                command.wait(timeout=_HANG)
                faults.free_disk()
        if command.status == 1 and kind in _OF_THE_DISK:  # otherwise no write has met the limit
            self.note(kind, struck.moment)
        self.report.story.append(f"exit status {command.status}")
        assert command.status in allowed, f"status {command.status}, not one of {allowed}:\n{command.output}"
        if command.status == 75:
            self.check_saved()
        if command.status == 1 and kind == "full disk":
            assert "No space left" in command.output, f"the cause is not named:\n{command.output}"
        if kind != "size limit" and not (kind == "SIGKILL" and target == "worker"):
            assert "Traceback" not in command.output, f"a traceback:\n{command.output}"
        if command.status and struck.damage:
            self.damage_newest(random.Random(struck.seed))
        return command.status

    def arm(self, gate):
        if not self.ahead:
            return None
        fault = self.ahead.popleft()
        count = self.counts[fault.moment] / (2 if self.case.swept and fault.moment in ("startup", "export") else 1)
        gate.hold_at(fault.moment, int(fault.share * count))
        return fault

    def strike(self, command, gate, fault):
        """Gives what was hit, if anything, and the next fault if this command should not even notice."""
        draw, kind, target = random.Random(fault.seed), fault.kind, None
        if fault.delay:
            gate.release()
            time.sleep(fault.delay)
        if kind.startswith("SIG"):
            target = faults.send(command, kind, fault.target, self.case.levels, draw)
            landed = target is not None
        elif kind == "full disk" and self.mounted:
            faults.fill_disk(draw)
            landed = True
        else:
            kind, landed = "size limit", faults.limit_sizes(command, draw)
        following = self.arm(gate) if (kind, target) == ("SIGTERM", "worker") else None
        if not fault.delay:
            gate.release()
        if target:
            self.note(f"{kind} to {target}", fault.moment)
        return (kind if landed else None, target), following

    def note(self, kind, moment):
        self.report.hits.append((kind, moment))
        self.report.story.append(f"{kind} ({moment})")

    def check_saved(self):
        """Status 75 promises that nothing is lost."""
        for run in runs_in(_DISTURBED):
            if status_of(run) == "interrupted":
                logged = max((row["step"] for row in rows(run)), default=0)
                assert logged <= max(saved_steps(run), default=0), f"{run} did not save step {logged}"

    def damage_newest(self, draw):
        unfinished = [run for run in runs_in(_DISTURBED) if status_of(run) not in ("completed", "stopped")]
        if not (candidates := [run for run in unfinished if saved_steps(run)]):
            return
        folder = draw.choice(candidates) / "checkpoints"
        *older, newest = sorted(folder.glob("step-*"))
        if _contents(newest) in self.damaged or (not older and self.case.swept):
            return
        faults.damage(newest, draw)
        self.damaged.add(_contents(newest))
        self.note("damaged checkpoint", "between starts")
        if not older and not any(folder.glob(".*.replaced")):  # it must refuse, and leave starting again to the user
            with closing(Gate()) as gate:
                output = gate.start(*self.command_for(_DISTURBED)).wait(1, _HANG).output
            assert "has no intact checkpoint" in output and _contents(newest) in self.damaged, output
            shutil.rmtree(folder)


def _contents(folder):
    return frozenset((path, path.read_bytes()) for path in folder.iterdir())
