"""A model that is built for a sharded layout has the weights that it has in one process."""

import copy
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from framework import RunError
from framework.core.seeds import seed_everything
from framework.core.tensors import full_tensor
from framework.distributed.world import World
from framework.parallel import FSDP
from framework.parallel.deferred import DeferredModel, tensor_names
from framework.parallel.parallelize import parallelize
from tests.processes import on_ranks

WIDTH = 513  # large enough to go into a file


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.register_buffer("table", torch.randn(WIDTH, WIDTH))
        raw = torch.empty(WIDTH, WIDTH)
        self.aliased = nn.Parameter(raw)
        self.apply(lambda module: isinstance(module, nn.Linear) and nn.init.trunc_normal_(module.weight, std=0.9))
        first, second, third, fourth, fifth, sixth = (layer.weight for layer in self.layers)
        nn.init.orthogonal_(first)
        second.data[3:9].mul_(third.data[:6])
        raw.uniform_(generator=torch.Generator().manual_seed(3))
        third.data.numpy()[0] = np.random.rand(WIDTH)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fourth.data.add_, 1).result()
        fifth.data = torch.tensor(sixth.tolist()).T * first
        self.copies = copy.deepcopy(self.layers[:2])
        self.register_buffer("same_table", copy.deepcopy(self.table))
        self.unpickled = pickle.loads(pickle.dumps(self.layers[3]))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.head.weight = sixth
        self.half_size = nn.Linear(2 * WIDTH, WIDTH).bfloat16()
        self.view = second.detach()[5]


def test_every_bit_agrees_whatever_the_constructor_does():
    seed_everything(0)
    expected, following = Awkward(), torch.rand(1)

    def build():
        seed_everything(0)
        model = parallelize(Awkward, World(torch.device("cpu")), FSDP(), lambda model: None, None, False).model
        assert model.head.weight is model.layers[5].weight
        assert len(model.aliased.to_local()) == WIDTH // 3
        assert torch.equal(torch.rand(1), following) and torch.equal(model.view, expected.view)
        found = {name: full_tensor(tensor) for name, tensor in model.state_dict().items()}
        torch.testing.assert_close(found, dict(expected.state_dict()), rtol=0, atol=0)

    on_ranks(3, build)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_whole_model_is_never_in_memory_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    growth, before = [], resident()

    def build():
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        growth.append(resident() - before)
        return model

    deferred = DeferredModel(build)
    assert growth[0] < 32 * 4 * 2**20 / 3
    deferred.materialise(torch.device("cpu"), tensor_names(deferred.model))
    assert not list(tmp_path.iterdir())
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_temporary_folder_that_fails_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(RunError, match=r"absent.*Set TMPDIR"):
        DeferredModel(lambda: nn.Linear(WIDTH, WIDTH))
