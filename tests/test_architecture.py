"""Rules about the source that import-linter does not check."""

import ast
import graphlib
import inspect
import sys
from importlib import import_module
from pathlib import Path

import pytest
from torch import nn

import framework
from framework import Schedule, Supervised
from tests.jobs import classifying, points

PACKAGE = Path(framework.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported(tree):
    """Every dotted name that a file imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_files_import_each_other_in_a_circle():
    graph = {
        module: {name if name in TREES else name.rpartition(".")[0] for name in imported(tree)} & TREES.keys()
        for module, tree in TREES.items()
    }
    assert "framework.engine.events" in graph["framework.engine.settings"]  # only under TYPE_CHECKING
    graphlib.TopologicalSorter(graph).prepare()


def test_only_compat_uses_private_names_of_other_libraries():
    outside = {module: tree for module, tree in TREES.items() if not module.startswith("framework.compat")}
    ours = set()
    for node in (node for tree in outside.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
    documented = {"_exit", "_fields", "_replace", "_asdict"}  # by Python, despite the underscore
    found = []
    for module, tree in outside.items():
        found += [(module, name) for name in imported(tree) if any(map(is_private, name.split(".")))]
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        found += [(module, name) for name in used - ours - documented if is_private(name) and not name.endswith("_")]
    assert not found


def test_every_public_module_class_and_function_has_a_docstring():
    missing = [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    for module, tree in TREES.items():
        definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        missing += [
            f"{module}.{node.name}" for node in definitions if node.name[0] != "_" and not ast.get_docstring(node)
        ]
    assert not missing


@pytest.mark.parametrize("package", ["", ".callbacks", ".data", ".optim", ".parallel", ".trackers"])
def test_help_explains_every_exported_name_with_its_arguments_and_methods(package):
    module = import_module(f"framework{package}")
    missing = []
    for name in module.__all__:
        exported = getattr(module, name)
        if not callable(exported):
            continue
        ancestors = [
            each for each in getattr(exported, "__mro__", [exported]) if each.__module__.startswith("framework")
        ]
        text = " ".join(
            each.__doc__ or "" for each in ancestors if not (each.__doc__ or "").startswith(each.__name__ + "(")
        )
        if not issubclass(exported if inspect.isclass(exported) else type, Exception):
            arguments = [each for each in inspect.signature(exported).parameters if each[0] != "_"]
            named_by_user = name not in ("Task", "Update")  # Users implement or receive these, and never make one.
            missing += [f"{name}({each})" for each in arguments if named_by_user and each not in text]
        members = {member for each in ancestors if inspect.isclass(each) for member in vars(each) if member[0] != "_"}
        for member in members - {"state_dict", "load_state_dict"}:
            value = getattr(exported, member)
            if (inspect.isfunction(value) or isinstance(value, property)) and not inspect.getdoc(value):
                missing.append(f"{name}.{member}")
    assert not missing


@pytest.mark.parametrize("scheduler", [Schedule(), Schedule().then("rest", to=0)], ids=["constant", "decaying"])
def test_a_plain_step_executes_in_at_most_14_files(scheduler):
    supervised = Supervised(nn.CrossEntropyLoss(), {"accuracy": framework.accuracy})
    steps = []

    def record(frame, event, argument):
        if event == "call" and Path(frame.f_code.co_filename).is_relative_to(PACKAGE):
            steps[-1].add(frame.f_code.co_filename)

    def task(model, batch):
        steps.append(set())
        sys.setprofile(record)
        return supervised(model, batch)

    try:
        classifying(task=task, scheduler=scheduler, data={"train": points(400)}, duration=9, evaluate_every=None).run()
    finally:
        sys.setprofile(None)
    # Now and then, a step also looks for control requests.
    plain = min(steps[4:8], key=len)
    assert str(PACKAGE / "loop.py") in plain
    assert len(plain) <= 14, sorted(plain)
