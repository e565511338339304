"""The degrees, and the combinations that are refused."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import ConfigError
from framework.data import AutoAccumulation
from framework.parallel import FSDP, HSDP, Pipeline, TensorParallel
from tests.jobs import tag
from tests.parallel.layouts import PLAN, Stack, job
from tests.processes import on_ranks


class Branching(Stack):
    def forward(self, tokens):
        return super().forward(tokens if tokens.sum() > 0 else tokens + 1)


class Dropping(Stack):
    def forward(self, tokens):
        return super().forward(tokens) * (random.random() < 0.9)


class InPlace(Stack):
    def forward(self, tokens):
        tokens.clamp_(max=5)
        return super().forward(tokens)


def with_hook():
    model = Stack()
    model.head.weight.register_hook(torch.zeros_like)
    return model


def on_meta():
    with torch.device("meta"):
        return Stack()


def with_finished_optimizer():
    model = Stack()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def test_what_cannot_work_is_refused_before_training():
    tied = partial(Stack, tied=True)
    cases = {
        "do not fit 2 ranks": (FSDP(shard=3), {}),
        "needs parallel.plan": (TensorParallel(), {}),
        "no module matches 'block.*'": (FSDP(blocks="block.*"), {}),
        "blocks.0.norm is not a Linear": (TensorParallel(plan={"blocks.*.norm": "colwise"}), {}),
        "width of 11, which 2 does not divide": (TensorParallel(plan={"head": "colwise_gathered"}), {}),
        "head shares its weight": (TensorParallel(plan={"head": "colwise_gathered"}), {"model": tied}),
        "blocks.0.up is named twice": (TensorParallel(plan=PLAN | {"blocks.0.up": "colwise"}), {}),
        "make 3 stages": (Pipeline(split_points=["blocks.1", "blocks.2"]), {}),
        "does not call blocks.9": (Pipeline(split_points=["blocks.9"]), {}),
        "nothing comes before embedding": (Pipeline(split_points=["embedding"]), {}),
        "cannot trace": (Pipeline(), {"model": Branching}),
        "draws random numbers": (Pipeline(), {"model": Dropping}),
        "clamp_ changes a tensor in place": (Pipeline(), {"model": InPlace}),
        "task in two parts": (Pipeline(), {"task": tag}),
        "accumulation=auto needs parallel=ddp": (FSDP(), {"accumulation": AutoAccumulation()}),
        "no repeated blocks": (FSDP(activation_checkpointing=True), {"model": partial(nn.Embedding, 11, 11)}),
        "weight is lazy": (FSDP(), {"model": partial(nn.LazyLinear, 3)}),
        "head.weight has a gradient hook": (FSDP(), {"model": with_hook}),
        "on the meta device": (FSDP(), {"model": on_meta}),
        "optimizer": (FSDP(), with_finished_optimizer()),
    }

    def refuse():
        for reason, (parallel, settings) in cases.items():
            with pytest.raises(ConfigError) as caught:
                job("run", parallel, **settings).run()
            assert reason in str(caught.value)

    on_ranks(2, refuse)
    assert not Path("run/metrics.jsonl").exists()


def test_the_chosen_option_takes_the_ranks_left_over(monkeypatch):
    def degrees(option, ranks):
        return {axis: degree for axis, degree in option.degrees(ranks).items() if degree > 1}

    assert degrees(FSDP(pipeline=2), 6) == {"pipeline": 2, "shard": 3}
    assert degrees(FSDP(shard=2), 6) == {"replicate": 3, "shard": 2}
    assert degrees(HSDP(), 8) == {"replicate": 4, "shard": 2}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert degrees(HSDP(tensor=2, plan=PLAN), 24) == {"replicate": 3, "shard": 4, "tensor": 2}
