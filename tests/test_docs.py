"""The manual's examples run, its links lead somewhere, and it names every setting.

Each page runs in a scratch folder, from top to bottom:

- A block whose first line is a comment with a path, such as `# experiments/rings/rings.py`, is written there.
- A `bash` block's commands must succeed, or end as a trailing `# exits with N` says.
- A `python` block runs as a script.
- A `yaml` block is a part of an experiment, and must pass a dry run on top of the default one.
- A `text` block is not run. It is for output, or for what needs a cluster or its stand-in, a download or installing.
"""

import re
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

from framework.config.schema import base_config
from tests.processes import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")

pytestmark = pytest.mark.filterwarnings("ignore:.*declarative_base")  # from importing Optuna
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module", autouse=True)
def warm():
    """Import once what most of the forked commands would."""
    for name in ("cli.command", "sweep.search", "launch.execute", "config.instantiate", "report.page"):
        import_module(f"framework.{name}")
    for name in ("summary.writer.record_writer", "plugins.hparams.plugin_data_pb2"):
        import_module(f"tensorboard.{name}")
    import_module("optuna")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def run_commands(text):
    for line in text.replace("\\\n", "").splitlines():
        if not line.startswith("python "):
            subprocess.run(["bash", "-ec", line], check=True)
            continue
        # The shell does the quoting and the patterns, and a fork stands in for starting Python.
        words = subprocess.check_output(["bash", "-ec", f"printf '%s\\n' {line}"], text=True).splitlines()
        assert words[1] == "-m", line
        status = re.search(r"# exits with (\d+)$", line)
        module = f"{words[2]}.__main__" if (ROOT / words[2].replace(".", "/")).is_dir() else words[2]
        cli(*words[3:], module=module, status=int(status[1]) if status else 0)


def run_script(text):
    name = f"example_{len(list(Path().glob('example_*')))}"
    write(f"{name}.py", f"{text}\n\ndef main():\n    pass\n")
    cli(module=name)


def check_settings(text):
    write("experiments/part/config.yaml", f"defaults: [digits]\n{text}")
    cli("experiment=part", "dry_run=true")


@each_page
def test_the_examples_run(page):
    runners = {"bash": run_commands, "python": run_script, "yaml": check_settings}
    for language, text in BLOCK.findall(page.read_text()):
        assert language in (*runners, "text"), f"a block must say its language:\n{text}"
        if path := FILE.match(text):
            write(path[1], text)
        elif language in runners:
            runners[language](text)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


@each_page
def test_the_links_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


def test_the_reference_lists_every_option_in_its_group():
    table = prose(ROOT / "docs/config.md").partition("## Groups")[2].partition("###")[0]
    rows = {row.split("`")[1]: row for row in table.splitlines() if row.startswith("| `")}
    options = [path.relative_to(ROOT / "conf") for path in (ROOT / "conf").glob("*/**/*.yaml")]
    assert options
    assert not [str(path) for path in options if f"`{path.stem}`" not in rows.get(str(path.parent), "")]


def test_the_reference_lists_every_key_of_the_base_config():
    base = base_config()
    keys = [
        f"{key}.{inner}" if inner else key
        for key, value in base.items()
        for inner in (value if value and isinstance(value, dict) else [""])
    ]
    assert len(keys) > 30
    reference = prose(ROOT / "docs/config.md") + prose(ROOT / "docs/sweeps.md")
    assert not [key for key in keys if f"`{key}`" not in reference]
