"""Tensor parallel: dividing single layers among ranks that share their examples."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from framework.core.catalog import find_modules
from framework.core.errors import require
from framework.core.tensors import is_sharded
from framework.parallel.deferred import tensor_names


def divide_layers(model: nn.Module, mesh: Any, plan: Mapping[str, str | None]) -> set[str]:
    """Apply the plan. Gives the names of whole parameters that see only a part of the activations."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    summed: set[str] = set()
    for pattern, style in plan.items():
        for name, module in find_modules(model, pattern, "parallel.plan").items() if style else ():
            if style == "summed":
                summed |= tensor_names(module, name)
                continue
            where = f"parallel.plan: {name}"
            require(isinstance(module, nn.Linear | nn.Embedding), f"{where} is not a Linear or an Embedding.")
            weight: Any = module.weight
            require(not is_sharded(weight), f"{where} is named twice.")
            require(not getattr(module, "sparse", False), f"{where} has sparse gradients, so it cannot be divided.")
            require(uses[id(weight)] == 1, f"{where} shares its weight with another layer, so it cannot be divided.")
            embedding, by_column = isinstance(module, nn.Embedding), str(style).startswith("colwise")
            width = weight.shape[0 if by_column != embedding else 1]
            require(width % mesh.size() == 0, f"{where} has a width of {width}, which {mesh.size()} does not divide.")
            if by_column:
                how: Any = ColwiseParallel(output_layouts=Replicate() if style == "colwise_gathered" else None)
            else:
                how = RowwiseParallel(input_layouts=Replicate() if style == "rowwise_scattered" or embedding else None)
            frozen = [leaf for leaf, parameter in module.named_parameters() if not parameter.requires_grad]
            parallelize_module(module, mesh, how, src_data_rank=None)
            for leaf in frozen:
                module.get_parameter(leaf).requires_grad_(False)
    return summed
