"""Playing one case: an undisturbed run, and then the same one through its faults to its end."""

import gc
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import deque
from contextlib import chdir, closing, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module

import yaml

from tests.campaign import faults
from tests.campaign.compare import assert_same, outcome, runs_in, status_of
from tests.campaign.moments import Gate
from tests.jobs import rows, saved_steps
from tests.toy import write_toy

_HANG = 90  # seconds; far below parallel.timeout, which must not be what ends a run
_STRAIGHT, _DISTURBED = faults.DISK / "straight", faults.DISK / "disturbed"
_WARM = """
    framework.run framework.cli.command framework.sweep.search framework.launch.local
    framework.callbacks framework.parallel.pipeline framework.report
    framework.parallel.sharded tests.campaign.parts plotly.offline antlr4.LL1Analyzer
    tensorboard.plugins.hparams.plugin_data_pb2 tensorboard.summary.writer.record_writer torch.distributed.checkpoint
    torch.profiler._cupti_monitor
"""
_OF_THE_DISK = {"full disk": "No space left", "size limit": "File too large"}


@dataclass
class Report:
    case: object
    hits: list[tuple[str, str]] = field(default_factory=list)  # the kind and moment of each fault that landed
    story: list[str] = field(default_factory=list)
    problem: str | None = None


def warm_up():
    """Import here what every command would."""
    for name in _WARM.split():
        with suppress(ImportError):  # it has moved, which costs only time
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
            fault, hits = self.arm(gate), []
            command = gate.start(*self.command_for(_DISTURBED))
            try:
                while fault:
                    command.until(lambda: gate.holds() or command.status is not None, _HANG)
                    if not gate.holds():
                        self.ahead.appendleft(fault)
                        break
                    hit, fault = self.strike(command, gate, fault)
                    hits.append(hit)
            finally:
                command.wait(timeout=_HANG)
                faults.free_disk()
        for hit in hits:
            if hit.kind in _OF_THE_DISK and any(cause in command.output for cause in _OF_THE_DISK.values()):
                self.note(hit.kind, hit.moment)  # only now is it known that a write met it
        self.report.story.append(f"exit status {command.status}")
        self.check_ending(command, hits)
        if command.status and hits[-1].damage:
            self.damage_newest(random.Random(hits[-1].seed))
        return command.status

    def arm(self, gate):
        if not self.ahead:
            return None
        fault = self.ahead.popleft()
        count = self.counts[fault.moment] / (2 if self.case.swept and fault.moment in ("startup", "export") else 1)
        gate.hold_at(fault.moment, int(fault.share * count))
        return fault

    def strike(self, command, gate, fault):
        """Gives the fault as it turned out. A command may not miss a worker, so then it also gets the next one."""
        draw = random.Random(fault.seed)
        if fault.delay:
            gate.release()
            time.sleep(fault.delay)
        if fault.kind not in _OF_THE_DISK:
            fault = replace(fault, target=faults.send(command, fault.kind, fault.target, self.case.levels, draw))
            if fault.target:
                self.note(f"{fault.kind} to {fault.target}", fault.moment)
        elif fault.kind == "full disk" and self.mounted:
            fault = replace(fault, target="disk")
            faults.fill_disk(draw)
        else:
            fault = replace(fault, kind="size limit", target="disk")
            faults.limit_sizes(command, draw)
        following = self.arm(gate) if fault.target == "worker" else None
        if not fault.delay:
            gate.release()
        return fault, following

    def check_ending(self, command, hits):
        """Any command may also get to its end, and must then have the undisturbed result."""
        allowed, output, landed = {0}, command.output, {(hit.kind, hit.target) for hit in hits if hit.target}
        for kind, target in landed:
            if kind == "SIGTERM":
                allowed.add(0 if target == "worker" else 75)
            else:
                allowed.add(-signal.SIGKILL if target in ("parent", "group") else 1)
        assert command.status in allowed, f"status {command.status}, not one of {allowed}:\n{output}"
        # The error for a worker that dies while it starts is torch's own, and a size limit also cuts the output short.
        if not landed & {("SIGKILL", "worker"), ("size limit", "disk")}:
            assert "Traceback" not in output, f"a traceback:\n{output}"
            if command.status == 1 and landed <= {("SIGKILL", "rank"), ("SIGKILL", "job")}:
                assert "killed by SIGKILL" in output, f"the cause is not named:\n{output}"
            if command.status == 1 and ("full disk", "disk") in landed:
                assert _OF_THE_DISK["full disk"] in output, f"the cause is not named:\n{output}"
        for run in runs_in(_DISTURBED) if command.status == 75 else ():
            if status_of(run) == "interrupted":
                logged = max((row["step"] for row in rows(run)), default=0)
                assert logged <= max(saved_steps(run), default=0), f"{run} did not save step {logged}"

    def note(self, kind, moment):
        self.report.hits.append((kind, moment))
        self.report.story.append(f"{kind} ({moment})")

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
