"""The private parts of process groups, DDP and FSDP do what the strategies rely on.

`forget_mesh_groups` is pinned by tests/distributed/test_world.py, which runs twice on equal meshes.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from framework.compat import torch_distributed
from tests.processes import on_ranks


def test_timeouts_broadcasts_and_buffers_under_ddp():
    def main():
        torch_distributed.set_timeout(timedelta(seconds=77), dist.group.WORLD)
        assert torch_distributed.get_timeout(dist.group.WORLD, torch.device("cpu")) == timedelta(seconds=77)

        rank = dist.get_rank()
        tensors = [torch.full((2, 3), rank + 1.0).T, torch.tensor(rank + 1)]
        torch_distributed.broadcast_coalesced(tensors)
        assert all((tensor == 1).all() for tensor in tensors)

        model = nn.Linear(1, 1)
        model.register_buffer("own", torch.tensor(rank))
        torch_distributed.hide_buffers_from_ddp(model)
        nn.parallel.DistributedDataParallel(model)(torch.zeros(1))
        assert model.own == rank

    on_ranks(2, main)


def test_a_hook_sees_fsdps_gradients_before_their_reduction_and_unfreezing_is_followed():
    def main():
        seen = []
        model = nn.Linear(2, 2)
        model.bias.requires_grad_(False)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        weight, bias = model.parameters()
        torch_distributed.before_fsdp_reduces(model, lambda copies: seen.append(copies[weight].grad.tolist()))
        inputs = torch.full((2,), float(dist.get_rank()))
        model(inputs).sum().backward()
        assert seen == [[inputs.tolist()] * 2] and bias.grad is None

        bias.requires_grad_(True)
        torch_distributed.refresh_fsdp_requires_grad(model)
        model(inputs).sum().backward()
        assert bias.grad.full_tensor().tolist() == [1, 1]

    on_ranks(2, main)
