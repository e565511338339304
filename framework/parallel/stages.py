"""Cutting a model's forward pass into pipeline stages.

Only the top of the model is traced. Blocks and torch's layers stay modules that are called as they are,
so shapes may vary, and FSDP, tensor parallel and train or eval mode keep working inside them.
"""

import copy
import inspect
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from framework.core.errors import ConfigError, RunError, nearest, require
from framework.core.seeds import random_state
from framework.core.tasks import call
from framework.core.tensors import map_tensors
from framework.parallel.deferred import tensor_names

_RANDOM = re.compile(r"^rand|dropout|bernoulli|^normal_?$|uniform|multinomial|poisson|^exponential|gumbel")


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, whole: Sequence[str]):
        super().__init__()
        self.whole = whole

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only what holds a block or a split point is opened."""
        return not any(inner.startswith(f"{name}.") for inner in self.whole)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["grad"] = torch.is_grad_enabled()  # a graph has no trace of `with torch.no_grad()`
        return node


def _operation(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op in ("call_function", "call_method") else ""


def _mark_gradients(graph: fx.Graph) -> None:
    """What reaches the output only detached gets no gradient. From a later stage it would get zeros."""
    for node in reversed(graph.nodes):
        passed_on = not node.users or any(user.meta["grad"] for user in node.users)
        node.meta["grad"] &= passed_on and _operation(node) != "detach"


class Cut:
    """One trace of the forward pass, with the stage of each node that depends on a module, a parameter or chance.

    The other nodes follow from the inputs alone, so any stage computes them for itself.
    """

    def __init__(self, model: nn.Module, graph: fx.Graph, points: Sequence[str]):
        self.graph = graph
        _mark_gradients(graph)
        read = graph.find_nodes(op="get_attr")
        self.parameters = {n for n in read if isinstance(operator.attrgetter(n.target)(model), nn.Parameter)}
        self.owners: dict[fx.Node, int] = {}
        stage, owners = 0, self.owners
        for node in graph.nodes:
            if node.op == "call_module" and stage < len(points) and f"{node.target}.".startswith(f"{points[stage]}."):
                stage += 1
            derived = any(source in owners or source in self.parameters for source in node.all_input_nodes)
            if derived or node.op in ("call_module", "output") or _RANDOM.search(_operation(node)):
                owners[node] = stage
            if re.fullmatch(r"(?!and_|or_).*[^_]_", _operation(node)) and node.all_input_nodes:
                changed = node.all_input_nodes[0]
                require(
                    changed in owners or (node.users and len(changed.users) == 1),
                    f"{_operation(node)} changes a tensor in place that each stage of the pipeline makes for itself. "
                    "Use the form that returns a new tensor, or move it into a module.",
                )
        if stage < len(points):
            called = [str(node.target) for node in graph.find_nodes(op="call_module")]
            raise ConfigError(
                f"parallel.split_points: the model does not call {points[stage]} after the points before it. "
                + nearest(points[stage], called)
            )
        self.crossing = [  # what each stage must pass to the next
            [node for node, owner in owners.items() if owner <= cut and any(owners[user] > cut for user in node.users)]
            for cut in range(len(points))
        ]
        for point, nodes in zip(points, self.crossing):
            require(nodes, f"parallel.split_points: nothing comes before {point}, so a stage would be empty.")

    def run(
        self, stage: int | None, arguments: Mapping[str, Any], received: Sequence[Any], model: nn.Module
    ) -> dict[fx.Node, Any]:
        """The values of a stage's nodes, or with `None` of all."""
        values = dict(zip(self.crossing[stage - 1], received)) if stage else {}
        interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=self.graph)
        interpreter.env = values
        for node, owner in self.owners.items():
            if stage in (None, owner):
                _compute(node, interpreter, arguments)
        return values


def _compute(node: fx.Node, interpreter: fx.Interpreter, arguments: Mapping[str, Any]) -> None:
    for source in node.all_input_nodes:
        if source not in interpreter.env:
            _compute(source, interpreter, arguments)
    is_input = node.op == "placeholder"
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.meta["grad"]):
        interpreter.env[node] = arguments[str(node.target).lstrip("*")] if is_input else interpreter.run_node(node)


class Stages:
    def __init__(self, model: nn.Module, blocks: Sequence[str], points: Sequence[str], device: torch.device):
        self.model, self.blocks, self.points, self.count = model, blocks, points, len(points) + 1
        self.signature = inspect.signature(model.forward)
        # An undivided copy without memory, to work out the shapes between stages. Unlike meta tensors,
        # fake ones follow autocast.
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        tensors = (*model.parameters(), *model.buffers())
        self._twin = copy.deepcopy(model, {id(tensor): self._like(tensor, device) for tensor in tensors}).eval()
        self._cuts: dict[tuple[bool, tuple[str, ...]], Cut] = {}
        self._shapes: dict[Any, list[list[Any]]] = {}
        optional = tuple(name for name, each in self.signature.parameters.items() if each.default is None)
        for training in (False, True):
            for absent in ((), optional):
                self._trace(training, absent)

    def _like(self, tensor: Tensor, device: torch.device) -> Tensor:
        with self._fake:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    def _trace(self, training: bool, absent: tuple[str, ...]) -> Cut:
        """A trace holds for one mode, and for one set of arguments that are None."""
        if (training, absent) in self._cuts:
            return self._cuts[training, absent]
        modes = {module: module.training for module in self.model.modules()}
        self.model.train(training)
        chance = random_state()
        try:
            with torch.enable_grad():
                graph = _Tracer([*self.blocks, *self.points]).trace(self.model, dict.fromkeys(absent))
        except Exception as error:
            raise ConfigError(
                f"{type(self.model).__name__}.forward cannot be cut into stages, because torch.fx cannot trace "
                f"it: {error}. Outside its blocks, it must not branch or loop on its inputs."
            ) from error
        finally:
            for module, mode in modes.items():
                module.training = mode
        require(
            random_state() == chance,
            f"{type(self.model).__name__}.forward draws random numbers outside its blocks, which a pipeline would "
            "draw only once. Move that into a module.",
        )
        for name in vars(self.model).keys() - vars(self._twin).keys():  # tracing keeps constants on the model
            setattr(self._twin, name, getattr(self.model, name))
        return self._cuts.setdefault((training, absent), Cut(self.model, graph, self.points))

    def bind(self, inputs: Any) -> dict[str, Any]:
        bound = call(self.signature.bind, inputs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def cut(self, inputs: Any) -> Cut:
        return self._trace(self.model.training, tuple(name for name, each in self.bind(inputs).items() if each is None))

    def _nodes(self, stage: int) -> Iterator[tuple[Cut, fx.Node]]:
        return ((cut, node) for cut in self._cuts.values() for node, owner in cut.owners.items() if owner == stage)

    def modules(self, stage: int) -> dict[str, nn.Module]:
        called = (str(node.target) for _, node in self._nodes(stage) if node.op == "call_module")
        return {name: self.model.get_submodule(name) for name in called}

    def names(self, stage: int) -> set[str]:
        """The parameters and buffers that a stage uses."""
        read = {str(n.target) for cut, node in self._nodes(stage) for n in node.all_input_nodes if n in cut.parameters}
        return read.union(*(tensor_names(module, name) for name, module in self.modules(stage).items()))

    def read_directly(self) -> set[str]:
        """The parameters and buffers that the forward pass uses without calling their module."""
        read = {str(node.target) for cut in self._cuts.values() for node in cut.graph.find_nodes(op="get_attr")}
        return read & tensor_names(self.model)

    def shapes(self, inputs: Any) -> list[list[Any]]:
        """For each cut, what crosses it, with fake tensors for tensors. Every rank works this out alone."""
        cut, arguments = self.cut(inputs), self.bind(inputs)
        key = (
            cut,
            *((each.shape, each.dtype) if isinstance(each, Tensor) else repr(each) for each in tree_leaves(arguments)),
        )
        if key not in self._shapes:
            fakes = map_tensors(arguments, lambda tensor: self._like(tensor, tensor.device))
            try:
                with torch.no_grad(), self._fake:
                    values = cut.run(None, fakes, (), self._twin)
            except Exception as error:
                raise RunError(f"A pipeline needs shapes that follow from the inputs' shapes alone: {error}") from error
            self._shapes[key] = [[values[node] for node in nodes] for nodes in cut.crossing]
        return self._shapes[key]


def even_points(blocks: Sequence[str], count: int) -> list[str]:
    require(len(blocks) >= count, f"{count} stages need {count} blocks, not {len(blocks)}. Set parallel.split_points.")
    return [blocks[len(blocks) * stage // count] for stage in range(1, count)]
