"""Repeated blocks are checkpointed and compiled."""

import warnings
from functools import partial

import torch
from torch import nn

from framework.parallel import DDP, FSDP, Pipeline, TensorParallel
from tests.jobs import VOCABULARY, assert_weights, classifying, plain_loop
from tests.parallel.layouts import EXAMPLES, PLAN, Stack, job, on_layouts
from tests.processes import on_ranks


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
