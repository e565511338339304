"""What `torch.distributed` keeps private about process groups, DDP, DTensor and FSDP."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

_BROADCAST_BUCKET_BYTES = 2**25

# Called as `set_timeout(timeout, group)`. It is public from torch 2.14.
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def get_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """Return how long the group's collectives on this device wait. torch has no public getter."""
    return group._get_backend(device).options._timeout


def broadcast_coalesced(tensors: list[Tensor]) -> None:
    """Give all ranks rank 0's values, as DDP does. `dist.broadcast` would need one message for each tensor."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, _BROADCAST_BUCKET_BYTES, 0)  # type: ignore[arg-type]


def hide_buffers_from_ddp(module: nn.Module) -> None:
    """Keep DDP from broadcasting the module's buffers. No argument does that without a warning in every version."""
    names = [name for name, _ in module.named_buffers()]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def forget_mesh_groups(mesh: DeviceMesh, groups: list[dist.ProcessGroup]) -> None:
    """Drop torch's references to the groups of a mesh that are being destroyed. No public method closes a mesh.

    DTensor's caches keep the mesh, and with it the groups' threads, alive. They also take meshes of the same ranks as
    equal, so they would answer for a later run's mesh with this one.
    """
    from torch.distributed.tensor import DTensor  # Only a run that has a mesh should pay for this import.

    registry = getattr(mesh, "_pg_registry", {})
    for group in groups:
        registry.pop(group.group_name, None)
    propagator: Any = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache_clear()
    if clear_native_cache := getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None):
        clear_native_cache()


def before_fsdp_reduces(module: Any, hook: Callable[[dict[nn.Parameter, nn.Parameter]], None]) -> None:
    """Call `hook` each time that FSDP is about to reduce the gradients of a module given to `fully_shard`.

    The hook gets a mapping from each sharded parameter to its gathered copy, which holds this rank's gradient.
    FSDP has no hook at that moment, and no public way to reach the gathered copies.
    """
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:  # FSDP shards none of the module's parameters.
        return
    post_backward = group.post_backward

    def hooked(*args: Any) -> None:
        if group.is_unsharded:
            hook({each.sharded_param: each.unsharded_param for each in group.fsdp_params})
        post_backward(*args)

    group.post_backward = hooked


def refresh_fsdp_requires_grad(module: Any) -> None:
    """Tell FSDP which of the module's parameters are trainable. By itself it looks only at its first forward pass."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:  # FSDP shards none of the module's parameters.
        return
    group._init_mp_dtypes()
    for each in group.fsdp_params:
        if hasattr(each, "_unsharded_param"):
            each._unsharded_param.requires_grad_(each.sharded_param.requires_grad)
