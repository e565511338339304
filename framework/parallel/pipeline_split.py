"""Splitting a model's forward pass into pipeline stages, with torch.fx.

Only the top of the model is traced. Blocks and torch's layers stay modules that are called as they are, so shapes
may vary, and FSDP, tensor parallel and train or eval mode keep working inside them.
"""

import copy
import inspect
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from framework.compat.pytorch import FakeTensorMode, tree_leaves
from framework.core.errors import ConfigError, RunError, require, suggest
from framework.core.seeds import random_state
from framework.core.tasks import call_model
from framework.core.tensors import map_tensors
from framework.parallel.deferred import tensor_names

# Both are patterns for the names of operations.
_RANDOM = re.compile(r"^rand|dropout|bernoulli|^normal_?$|uniform|multinomial|poisson|^exponential|gumbel")
_IN_PLACE = re.compile(r"(?!and_|or_).*[^_]_")


class SplitModel:
    """A model whose forward pass can be run one stage at a time. A new stage begins at each module in `points`.

    Cut `s` lies between the stages `s` and `s + 1`. `inputs` is always what a task's `inputs` returned.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[str], points: Sequence[str], device: torch.device):
        self.count = len(points) + 1
        self._model = model
        self._blocks = blocks
        self._points = points
        self._signature = inspect.signature(model.forward)
        # An undivided copy without memory gives the shapes at the cuts. Unlike meta tensors, fake ones follow autocast.
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        fakes = {id(tensor): self._fake(tensor, device) for tensor in (*model.parameters(), *model.buffers())}
        self._fake_model = copy.deepcopy(model, fakes).eval()
        self._traces: dict[tuple[bool, tuple[str, ...]], _Trace] = {}
        self._shapes: dict[tuple[object, ...], list[list[Any]]] = {}
        # These first traces decide which stage holds which parameter.
        optional = tuple(name for name, each in self._signature.parameters.items() if each.default is None)
        for training in (False, True):
            self._trace(training, ())
            self._trace(training, optional)

    def run_stage(self, stage: int, inputs: Any, received: Sequence[Any]) -> Any:
        """Run a stage on what crossed the cut before it. Return what crosses the next, or else the model's outputs."""
        arguments = self._bind(inputs)
        trace = self._trace_for(arguments)
        known = dict(zip(trace.crossing[stage - 1], received)) if stage else {}
        values = trace.run(self._model, arguments, trace.nodes(stage), known)
        if stage == self.count - 1:
            return values[trace.graph.output_node()]
        return [values[node] for node in trace.crossing[stage]]

    def shapes(self, inputs: Any) -> list[list[Any]]:
        """Return the values that cross each cut, with fake tensors for tensors. Every rank works this out alone."""
        arguments = self._bind(inputs)
        trace = self._trace_for(arguments)
        leaves = tree_leaves(arguments)
        key = (trace, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves))
        if key not in self._shapes:
            fakes = map_tensors(arguments, lambda tensor: self._fake(tensor, tensor.device))
            try:
                with torch.no_grad(), self._fake_mode:
                    values = trace.run(self._fake_model, fakes, list(trace.stage_of), {})
            except Exception as error:
                raise RunError(f"A pipeline needs shapes that follow from the inputs' shapes alone: {error}") from error
            self._shapes[key] = [[values[node] for node in nodes] for nodes in trace.crossing]
        return self._shapes[key]

    def modules(self, stage: int) -> dict[str, nn.Module]:
        """Return the modules that a stage calls, by name."""
        called = (str(node.target) for _, node in self._nodes(stage) if node.op == "call_module")
        return {name: self._model.get_submodule(name) for name in called}

    def tensor_names(self, stage: int) -> set[str]:
        """Return the names of the parameters that a stage reads, and of all tensors in the modules that it calls."""
        names = set()
        for trace, node in self._nodes(stage):
            names |= {str(source.target) for source in node.all_input_nodes if source in trace.parameters}
        for name, module in self.modules(stage).items():
            names |= tensor_names(module, name)
        return names

    def read_directly(self) -> set[str]:
        """Return the names of the parameters and buffers that the forward pass uses without calling their module."""
        read = {str(node.target) for trace in self._traces.values() for node in trace.graph.find_nodes(op="get_attr")}
        return read & tensor_names(self._model)

    def _nodes(self, stage: int) -> Iterator[tuple["_Trace", fx.Node]]:
        return ((trace, node) for trace in self._traces.values() for node in trace.nodes(stage))

    def _fake(self, tensor: Tensor, device: torch.device) -> Tensor:
        with self._fake_mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    def _bind(self, inputs: Any) -> dict[str, Any]:
        """Return the arguments of the model's `forward` by name."""
        bound = call_model(self._signature.bind, inputs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def _trace_for(self, arguments: Mapping[str, Any]) -> "_Trace":
        return self._trace(self._model.training, tuple(name for name, value in arguments.items() if value is None))

    def _trace(self, training: bool, absent: tuple[str, ...]) -> "_Trace":
        """Return the trace for one mode, and for one set of arguments that are None. Each is made only once."""
        if (training, absent) in self._traces:
            return self._traces[training, absent]
        model = self._model
        modes = {module: module.training for module in model.modules()}
        model.train(training)
        random_state_before = random_state()
        try:
            with torch.enable_grad():
                graph = _Tracer([*self._blocks, *self._points]).trace(model, dict.fromkeys(absent))
        except Exception as error:
            raise ConfigError(
                f"{type(model).__name__}.forward cannot be cut into stages, because torch.fx cannot trace "
                f"it: {error}. Outside its blocks, it must not branch or loop on its inputs."
            ) from error
        finally:
            for module, mode in modes.items():
                module.training = mode
        require(
            random_state() == random_state_before,
            f"{type(model).__name__}.forward draws random numbers outside its blocks, which a pipeline would "
            "draw only once. Move that into a module.",
        )
        for name in vars(model).keys() - vars(self._fake_model).keys():  # Tracing stores constants on the model.
            setattr(self._fake_model, name, getattr(model, name))
        return self._traces.setdefault((training, absent), _Trace(model, graph, self._points))


class _Tracer(fx.Tracer):
    """Traces down to the modules that are named in `leaves`, and into no module that does not hold one of them."""

    proxy_buffer_attributes = True

    def __init__(self, leaves: Sequence[str]):
        super().__init__()
        self._leaves = leaves

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(leaf.startswith(f"{name}.") for leaf in self._leaves)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["grad"] = torch.is_grad_enabled()  # A graph by itself does not record `with torch.no_grad()`.
        return node


class _Trace:
    """One trace of the forward pass, with its nodes assigned to stages.

    A node has a stage if it depends on a module, a parameter or random numbers. The other nodes follow from the
    inputs alone, so any stage that needs one computes it for itself.
    """

    def __init__(self, model: nn.Module, graph: fx.Graph, points: Sequence[str]):
        self.graph = graph
        attributes = graph.find_nodes(op="get_attr")
        self.parameters = {
            node for node in attributes if isinstance(operator.attrgetter(node.target)(model), nn.Parameter)
        }
        self.stage_of: dict[fx.Node, int] = {}
        self._assign_stages(points)
        self.crossing = [self._crossing(cut) for cut in range(len(points))]  # for each cut, the nodes that cross it
        for point, nodes in zip(points, self.crossing):
            require(nodes, f"parallel.split_points: nothing comes before {point}, so a stage would be empty.")
        # What reaches the output only detached must get no gradient. From a later stage, it would get zeros.
        for node in reversed(graph.nodes):
            reaches_output = not node.users or any(user.meta["grad"] for user in node.users)
            node.meta["grad"] &= reaches_output and _operation(node) != "detach"

    def _assign_stages(self, points: Sequence[str]) -> None:
        stage = 0
        for node in self.graph.nodes:
            if node.op == "call_module" and stage < len(points) and f"{node.target}.".startswith(f"{points[stage]}."):
                stage += 1
            derived = any(source in self.stage_of or source in self.parameters for source in node.all_input_nodes)
            if derived or node.op in ("call_module", "output") or _RANDOM.search(_operation(node)):
                self.stage_of[node] = stage
            if _IN_PLACE.fullmatch(_operation(node)) and node.all_input_nodes:
                changed = node.all_input_nodes[0]
                require(
                    changed in self.stage_of or (node.users and len(changed.users) == 1),
                    f"{_operation(node)} changes a tensor in place that each stage of the pipeline makes for itself. "
                    "Use the form that returns a new tensor, or move it into a module.",
                )
        if stage < len(points):
            called = [str(node.target) for node in self.graph.find_nodes(op="call_module")]
            raise ConfigError(
                f"parallel.split_points: the model does not call {points[stage]} after the points before it. "
                + suggest(points[stage], called)
            )

    def _crossing(self, cut: int) -> list[fx.Node]:
        """Return the nodes that are computed before a cut, and used after it."""
        before = (node for node, stage in self.stage_of.items() if stage <= cut)
        return [node for node in before if any(self.stage_of[user] > cut for user in node.users)]

    def nodes(self, stage: int) -> list[fx.Node]:
        """Return the nodes of one stage, in order."""
        return [node for node, own_stage in self.stage_of.items() if own_stage == stage]

    def run(
        self, model: nn.Module, arguments: Mapping[str, Any], nodes: list[fx.Node], known: dict[fx.Node, Any]
    ) -> dict[fx.Node, Any]:
        """Add to the `known` values those of `nodes`, and of whatever else they need, and return them all."""
        interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=self.graph)
        interpreter.env = known
        for node in nodes:
            _compute(node, interpreter, arguments)
        return known


def _compute(node: fx.Node, interpreter: fx.Interpreter, arguments: Mapping[str, Any]) -> None:
    for source in node.all_input_nodes:
        if source not in interpreter.env:
            _compute(source, interpreter, arguments)
    if node.op == "placeholder":
        interpreter.env[node] = arguments[str(node.target).lstrip("*")]
        return
    with torch.set_grad_enabled(torch.is_grad_enabled() and node.meta["grad"]):
        interpreter.env[node] = interpreter.run_node(node)


def _operation(node: fx.Node) -> str:
    """Return the name of the function or method that a node calls, or "" if it calls neither."""
    return getattr(node.target, "__name__", str(node.target)) if node.op in ("call_function", "call_method") else ""
