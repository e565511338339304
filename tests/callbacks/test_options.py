"""The option files, through the command line."""

from pathlib import Path

from framework.config import CONF
from tests.jobs import result, rows
from tests.processes import cli

COMMON = ("hydra.run.dir=run", "device=cpu")


def test_all_shipped_callbacks_work_together():
    Path("policy.py").write_text("class Steady:\n    def __call__(self, observation):\n        return [0.5]\n")
    names = ",".join(path.stem for path in (CONF / "callbacks").glob("*.yaml"))
    settings = ["callbacks.controller.policy._target_=policy.Steady", "callbacks.statistics.every=10", "duration=20"]
    cli(*COMMON, f"callbacks=[{names}]", *settings)
    keys = {key for row in rows() for key in row}
    assert {"stats/noise_scale", "time/data", "controller/lr_scale", "batch_growth/noise_scale"} <= keys
    assert all(Path("run", name).exists() for name in ("gradient_report.json", "profile", "tensorboard"))


def test_a_bad_value_is_refused_before_training():
    assert "ema.decay must be" in cli(*COMMON, "callbacks=[ema]", "callbacks.ema.decay=1", status=2)
    assert "Did you mean patience" in cli(
        *COMMON, "callbacks=[spike_guard]", "+callbacks.spike_guard.patiance=1", status=2
    )


def test_quick_passes_through_everything_whatever_the_schedule():
    Path("experiments/long").mkdir(parents=True)
    schedule = "scheduler: {phases: {warmup: {duration: 1000, to: 1.0}}}"
    Path("experiments/long/config.yaml").write_text(f"defaults: [digits, _self_]\nduration: 5000\n{schedule}\n")
    cli(*COMMON, "experiment=long", "debug=quick")
    assert [row["step"] for row in rows(having="train/loss")] == [1, 2, 3, 4]
    assert [row["step"] for row in rows(having="val/loss")] == [2, 4]
    assert Path("run/weights/model.safetensors").exists()


def test_overfit_learns_one_batch_and_little_else():
    cli(*COMMON, "debug=overfit", "tracker=none")
    assert result()["metrics"]["train/loss"] < 0.02 < 0.3 < result()["metrics"]["val/loss"]


def test_anomaly_fails_at_the_first_nan():
    Path("faulty.py").write_text("def task(model, batch):\n    return (model(batch[0]).sum() * 0).sqrt()\n")
    output = cli(*COMMON, "debug=anomaly", "task={_target_:faulty.task,_partial_:true}", "tracker=none", status=1)
    assert "returned nan values" in output
    assert Path("run/gradient_report.json").exists()
