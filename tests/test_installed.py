"""The wheel holds all that a run needs, away from the checkout."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.jobs import result

CHECKOUT = Path(__file__).parents[1]
# One process, because importing torch is most of the cost.
SCRIPT = """
import sys
import framework.run, framework.report.__main__

sys.argv[1:] = ["optimizer=adamw", "scheduler=cosine_warmup", "duration=3epochs", "hydra.run.dir=run"]
assert framework.run.main() == 0
sys.argv[1:] = ["run"]
assert not framework.report.__main__.main()
ours = [module for name, module in sys.modules.items() if "framework" in name and getattr(module, "__file__", None)]
open("imported.txt", "w").write("\\n".join(module.__file__ for module in ours))
"""


def test_the_default_job_and_its_report_run_from_the_wheel_in_an_empty_directory(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    options = ["--no-build-isolation"] if importlib.util.find_spec("hatchling") else []
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", *options, CHECKOUT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"framework", "hydra_plugins"}
    for folder, home in {"framework": site, "conf": site / "framework", "experiments": site / "framework"}.items():
        files = [
            path for path in (CHECKOUT / folder).rglob("*") if path.suffix in (".py", ".yaml", ".css", ".js", ".gz")
        ]
        if folder == "experiments":  # a clone may hold its owner's experiments too
            files = [
                path for path in files if {"digits", "finetune", "shakespeare"} & set(path.relative_to(CHECKOUT).parts)
            ]
        assert files
        assert [path for path in files if not (home / path.relative_to(CHECKOUT)).is_file()] == []

    work.mkdir()
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=work, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    imported = [Path(line) for line in (work / "imported.txt").read_text().splitlines()]
    assert site / "framework/experiments/digits/digits.py" in imported
    assert [path for path in imported if path.is_relative_to(CHECKOUT / "framework")] == []
    assert result(work / "run")["metrics"]["val/accuracy"] > 0.8
    (page,) = work.rglob("report.html")
    for part in ("page.css", "page.js"):
        assert (CHECKOUT / "framework/report" / part).read_text().strip() in page.read_text()
