"""Cutting a model's forward pass into pipeline stages.

Only the top of the model is traced. Blocks and torch's layers stay modules that are called as they are,
so shapes may vary, and FSDP, tensor parallel and train or eval mode keep working inside them.
"""

import copy
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_flatten

from framework.core.errors import ConfigError, RunError, nearest, require
from framework.core.tasks import call
from framework.core.trees import map_tensors
from framework.parallel.deferred import tensor_names


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, whole: Sequence[str]):
        super().__init__()
        self.whole = whole

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only what holds a block or a split point is opened."""
        return not any(inner.startswith(f"{name}.") for inner in self.whole)


class Stages:
    def __init__(self, model: nn.Module, blocks: Sequence[str], points: Sequence[str]):
        self.model, self.count = model, len(points) + 1
        self.signature = inspect.signature(model.forward)
        self.graphs = {training: self._trace([*blocks, *points], training) for training in (False, True)}
        self.owners = {training: self._assign(graph, points) for training, graph in self.graphs.items()}
        self.twin = copy.deepcopy(model).to("meta")  # undivided, to work out the shapes between stages
        self._shapes: dict[Any, list[list[Tensor]]] = {}

    def _trace(self, whole: Sequence[str], training: bool) -> fx.Graph:
        modes = {module: module.training for module in self.model.modules()}
        self.model.train(training)
        try:
            return _Tracer(whole).trace(self.model)
        except Exception as error:
            raise ConfigError(
                f"{type(self.model).__name__}.forward cannot be cut into stages, because torch.fx cannot trace "
                f"it: {error}. Outside its blocks, it must not branch or loop on its inputs."
            ) from error
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _assign(self, graph: fx.Graph, points: Sequence[str]) -> dict[fx.Node, int]:
        """The stage of each node that depends on a module or a parameter. Any stage can compute the rest."""
        owners, stage = {}, 0
        for node in graph.nodes:
            inside = node.op == "call_module" and stage < len(points)
            if inside and f"{node.target}.".startswith(f"{points[stage]}."):
                stage += 1
            reads_parameter = any(self._is_parameter(source) for source in node.all_input_nodes)
            if (
                node.op in ("call_module", "output")
                or reads_parameter
                or any(n in owners for n in node.all_input_nodes)
            ):
                owners[node] = stage
        if stage < len(points):
            called = [str(node.target) for node in graph.nodes if node.op == "call_module"]
            raise ConfigError(
                f"parallel.split_points: the model does not call {points[stage]} after the points before it. "
                + nearest(points[stage], called)
            )
        return owners

    def _is_parameter(self, node: fx.Node) -> bool:
        return node.op == "get_attr" and isinstance(operator.attrgetter(str(node.target))(self.model), nn.Parameter)

    def modules(self, stage: int) -> dict[str, nn.Module]:
        nodes = (node for node, owner in self.owners[True].items() if owner == stage and node.op == "call_module")
        return {str(node.target): self.model.get_submodule(str(node.target)) for node in nodes}

    def names(self, stage: int) -> set[str]:
        """The parameters and buffers that a stage uses."""
        names: set[str] = set()
        for owners in self.owners.values():
            for node in (node for node, owner in owners.items() if owner == stage):
                if node.op == "call_module":
                    names |= tensor_names(self.model.get_submodule(str(node.target)), str(node.target))
                names |= {str(source.target) for source in node.all_input_nodes if self._is_parameter(source)}
        return names

    def crossing(self, stage: int) -> list[fx.Node]:
        """What `stage` must pass to the next one."""
        owners = self.owners[self.model.training]
        return [n for n, owner in owners.items() if owner <= stage and any(owners[user] > stage for user in n.users)]

    def run(self, stage: int | None, inputs: Any, received: Sequence[Any], model: nn.Module) -> dict[fx.Node, Any]:
        """The values of a stage's nodes, or with `None` of all."""
        graph, owners = self.graphs[self.model.training], self.owners[self.model.training]
        bound = call(self.signature.bind, inputs)
        bound.apply_defaults()
        values = dict(zip(self.crossing(stage - 1), received)) if stage else {}
        interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=graph)
        interpreter.env = values

        def compute(node: fx.Node) -> None:
            for source in node.all_input_nodes:
                if source not in values:
                    compute(source)
            is_input = node.op == "placeholder"
            values[node] = bound.arguments[str(node.target).lstrip("*")] if is_input else interpreter.run_node(node)

        for node, owner in owners.items():
            if stage in (None, owner):
                compute(node)
        return values

    def output(self, values: Mapping[fx.Node, Any]) -> Any:
        return values[self.graphs[self.model.training].output_node()]

    def shapes(self, inputs: Any) -> list[list[Any]]:
        """For each cut, what crosses it, with meta tensors for tensors. Every rank works this out alone."""
        leaves = tree_flatten(dict(inputs) if isinstance(inputs, Mapping) else inputs)[0]
        key = (self.model.training, *(leaf.shape if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves))
        if key not in self._shapes:
            try:
                with torch.no_grad():
                    values = self.run(None, map_tensors(inputs, lambda tensor: tensor.to("meta")), (), self.twin.eval())
            except Exception as error:
                raise RunError(f"A pipeline needs shapes that follow from the inputs' shapes alone: {error}") from error
            self._shapes[key] = [[values[node] for node in self.crossing(cut)] for cut in range(self.count - 1)]
        return self._shapes[key]


def even_points(blocks: Sequence[str], count: int) -> list[str]:
    require(len(blocks) >= count, f"{count} stages need {count} blocks, not {len(blocks)}. Set parallel.split_points.")
    return [blocks[len(blocks) * stage // count] for stage in range(1, count)]
