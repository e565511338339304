"""Degrees, blocks, and the combinations that are refused."""

import random
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import ConfigError
from framework.data import AutoAccumulation
from framework.parallel import DDP, FSDP, HSDP, Pipeline, TensorParallel
from tests.jobs import VOCABULARY, assert_weights, classifying, plain_loop, tag
from tests.parallel.layouts import EXAMPLES, PLAN, Stack, job, on_layouts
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


def test_checkpointed_blocks_run_twice_with_the_same_dropout():
    calls = []

    def model():
        stack = Stack(dropout=0.3)
        stack.blocks[1].up.register_forward_pre_hook(lambda *_: calls.append(1))
        return stack

    job("plain", DDP(), model, 2).run()
    assert len(calls) == 2
    job("checkpointed", DDP(activation_checkpointing=True), model, 2).run()
    assert len(calls) == 2 + 4
    assert_weights("checkpointed", "plain")


def test_checkpointed_blocks_count_each_batch_once_in_their_statistics():
    def model():
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)))

    classifying("plain", model=model, duration=2).run()
    classifying("checkpointed", model=model, duration=2, parallel=DDP(activation_checkpointing=True)).run()
    assert_weights("checkpointed", "plain")


def test_compiled_blocks_share_their_graphs(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def train(name, parallel):
        warnings.resetwarnings()  # Dynamo provokes some, and hides them itself
        graphs.clear()
        torch.compiler.reset()
        job(name, parallel, steps=1, compile=True).run()
        return len(graphs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    layouts = {
        "ddp": DDP(activation_checkpointing=True),
        "fsdp": FSDP(blocks="blocks.*", activation_checkpointing=True),
        "tensor": TensorParallel(plan=PLAN),
        "pipeline": Pipeline(),
    }
    for name, count in on_layouts(2, train, layouts)[0].items():
        assert 0 < count <= 2, name
        assert_weights(name, plain_loop(Stack, EXAMPLES, 13, 1, max_norm=0.3)[0], 1e-9)


def test_a_model_of_torchs_own_layers_is_compiled(monkeypatch):
    operations = set()

    def backend(graph, inputs, **_):
        operations.update(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return graph

    def model():
        return nn.Sequential(nn.Embedding(VOCABULARY, 7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, VOCABULARY))

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    (found,) = on_ranks(1, lambda: job("run", DDP(), model, steps=1, compile=True).run() and operations)
    assert {"embedding", "linear", "tanh"} <= found
    assert_weights("run", plain_loop(model, EXAMPLES, 13, 1, max_norm=0.3)[0], 1e-9)
