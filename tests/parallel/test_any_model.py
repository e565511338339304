"""FSDP with no other setting, on models that were not written for it."""

from functools import partial

import pytest
import torch
from torch import nn

from framework import Loss, NextToken, RunError
from framework.data import FixedAccumulation
from framework.parallel import FSDP, Pipeline, TensorParallel
from tests.jobs import VOCABULARY, assert_weights, plain_loop, tagging
from tests.parallel.layouts import PLAN, Stack, on_layouts
from tests.processes import on_ranks

# Of one length, because these models mix positions, and padding would change them.
EXAMPLES = [
    {"tokens": tokens, "labels": tokens.roll(1)}
    for tokens in torch.randint(VOCABULARY, (11, 4), generator=torch.Generator().manual_seed(0))
]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1)  # decay shows who had a gradient


def between(width, *layers):
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.Linear(width, VOCABULARY))


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 512, dropout=0.0, batch_first=True)
    return between(64, nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def in_place():
    return between(256, nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Linear(256, 256), nn.ReLU(inplace=True))


def convolutional():
    convolutions = [nn.Conv2d(4, 2048, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(2048, 4, 3, padding=1)]
    return between(4, nn.Unflatten(2, (2, 2)), *convolutions, nn.Flatten(2))


def sharing_blocks():
    model = in_place()
    model[3].weight = model[1].weight
    return model


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def recurrent():
    return between(96, Recurrent(96, 96, batch_first=True), Recurrent(96, 96, 2, batch_first=True))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False, **sizes))
    model.register_forward_hook(lambda module, inputs, outputs: outputs.logits)
    return model


class Routed(nn.Module):
    """Each example chooses an expert, so ranks and steps differ in what they use."""

    def __init__(self, width=5):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(VOCABULARY))
        self.scales = nn.ParameterList(torch.tensor(1.5) for _ in range(VOCABULARY))
        self.unused = nn.Linear(2, 1)

    def forward(self, tokens):
        chosen = zip(tokens[:, 0].tolist(), self.embedding(tokens))
        return self.head(torch.stack([self.experts[first](x) * self.scales[first] for first, x in chosen]))


def train(directory, parallel, model, optimizer=SGD, **settings):
    options = {"optimizer": optimizer, "task": NextToken(), "evaluate_every": 2, **settings}
    tagging(EXAMPLES, 5, 4, directory, model=model, parallel=parallel, data={"val": EXAMPLES[:2]}, **options).run()


def test_common_architectures_match_the_plain_loop():
    models = {each.__name__: each for each in (encoder, in_place, convolutional, sharing_blocks, recurrent, llama)}
    expected = {name: plain_loop(model, EXAMPLES, 5, 4, SGD)[0] for name, model in models.items()}
    on_layouts(2, lambda name, parallel: train(name, parallel, models[name]), dict.fromkeys(models, FSDP()))
    for name, model in expected.items():
        assert_weights(name, model, 1e-6 if name == "llama" else 1e-9)  # its norms compute in float32


def test_a_hugging_face_model_takes_a_tensor_plan():
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"*.layers.*.{name}_proj": "colwise" for name in columns}
    plan |= {f"*.layers.*.{name}_proj": "rowwise" for name in ("self_attn.o", "mlp.down")}
    expected = plain_loop(llama, EXAMPLES, 5, 4, SGD)[0]
    on_ranks(2, lambda: train("run", TensorParallel(plan=plan), llama))
    assert_weights("run", expected, 1e-6)


def test_parameters_that_only_some_ranks_and_steps_use():
    layouts = {"fsdp": FSDP(), "accumulating": FSDP()}
    steps = {"fsdp": FixedAccumulation(1), "accumulating": FixedAccumulation(2)}
    on_layouts(3, lambda name, parallel: train(name, parallel, Routed, accumulation=steps[name]), layouts)
    for name in layouts:
        assert_weights(name, plain_loop(Routed, EXAMPLES, 5, 4, SGD)[0], 1e-9)


def test_a_block_that_only_some_ranks_call_fails_the_run():
    with pytest.raises(RunError, match=r"Only some ranks called experts\.\d+.*parallel.blocks=\[\]"):
        on_ranks(2, lambda: train("run", FSDP(), partial(Routed, 256)))
    on_ranks(2, lambda: train("whole", FSDP(blocks=[]), partial(Routed, 256)))
    assert_weights("whole", plain_loop(partial(Routed, 256), EXAMPLES, 5, 4, SGD)[0], 1e-9)


def test_sparse_embeddings():
    def model(sparse):
        stack = Stack()
        stack.embedding.sparse = sparse
        return stack

    sgd = partial(torch.optim.SGD, lr=0.1)
    layouts = {"fsdp": FSDP(), "tensor": TensorParallel(plan=PLAN), "pipeline": Pipeline()}
    on_layouts(2, lambda name, parallel: train(name, parallel, partial(model, True), sgd), layouts)
    for name in layouts:
        assert_weights(name, plain_loop(partial(model, False), EXAMPLES, 5, 4, sgd)[0], 1e-9)


def test_a_rank_may_return_a_constant_with_no_weight():
    class Idle(NextToken):
        def loss(self, outputs, batch):
            chosen = batch["tokens"][0].equal(EXAMPLES[0]["tokens"])
            return super().loss(outputs, batch) if chosen else Loss(torch.zeros(()), 0)

    def run(name, parallel):
        tagging(EXAMPLES[:4], 4, 2, name, model=Stack, task=Idle(), parallel=parallel).run()

    layouts = {"fsdp": FSDP(), "by-block": FSDP(blocks="blocks.*"), "pipeline": Pipeline()}
    on_layouts(2, run, layouts)
    for name in layouts:
        assert_weights(name, plain_loop(Stack, EXAMPLES[:2], 2, 2)[0], 1e-9)


class Choosing(Stack):
    """Both of its last blocks run, and each rank uses the output of one."""

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head([block(x) for block in self.blocks[2:]][torch.distributed.get_rank()])


def test_a_block_whose_output_only_some_ranks_use_fails_the_run():
    with pytest.raises(RunError, match=r"depends on blocks\.\d on only some ranks"):
        on_ranks(2, lambda: train("run", FSDP(blocks="blocks.*"), Choosing), 20)


class Tangled(Stack):
    """It has a skip over all stages, an optional argument, and a weight that it reads outside its module."""

    def forward(self, tokens, offset=None):
        batch, length = tokens.shape
        first = x = self.embedding(tokens) + torch.arange(length, device=tokens.device)[:, None] / 4
        for block in self.blocks:
            x = block(x if offset is None else x + offset)
        mixed = (x + first).view(batch * length, first.size(-1)) @ self.embedding.weight.T + self.blocks[3].up.bias[0]
        return mixed.view(batch, length, -1) * torch.tensor([0.5])


def test_a_pipeline_follows_what_the_forward_pass_does():
    layouts = {"sharded": FSDP(pipeline=2, split_points=["blocks.1.up"])}
    on_layouts(4, lambda name, parallel: train(name, parallel, Tangled), layouts)
    assert_weights("sharded", plain_loop(Tangled, EXAMPLES, 5, 4, SGD)[0], 1e-9)


class Codes(nn.Module):
    def forward(self, tokens):
        return tokens + 2**60, torch.polar(torch.ones(()), tokens.float())[..., None]


class Probe(Stack):
    """Its first block learns nothing, and huge integers, complex numbers and noise cross the cut."""

    def __init__(self):
        super().__init__()
        self.codes = Codes()

    def forward(self, tokens):
        codes, turns = self.codes(tokens)
        noise = torch.rand_like(tokens.double())[..., None]
        with torch.no_grad():
            x = self.blocks[0](self.embedding(tokens))
        noisy = self.blocks[1](x) + noise
        x = self.blocks[3](self.blocks[2](x) + noisy - noise)
        return self.head(x + turns.imag + (codes % 3)[..., None])


class Detached(Stack):
    def forward(self, tokens):
        return self.head(self.blocks[2](self.blocks[1](self.embedding(tokens))).detach())


def test_a_pipeline_keeps_no_grad_detach_and_every_kind_of_value():
    models = {"probe": Probe, "detached": Detached}
    on_layouts(2, lambda name, parallel: train(name, parallel, models[name]), dict.fromkeys(models, Pipeline()))
    for name, model in models.items():
        assert_weights(name, plain_loop(model, EXAMPLES, 5, 4, SGD)[0], 1e-9)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.up = nn.Embedding(VOCABULARY, 4), nn.Linear(4, 8)
        self.gate, self.down, self.wide = nn.PReLU(), nn.Linear(8, 4), nn.Linear(4, 6)
        self.head = nn.Linear(6, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.wide(self.down(self.gate(self.up(self.embedding(tokens))))).tanh())


def test_every_style_of_a_tensor_plan():
    plan = {"embedding": "colwise_gathered", "up": "colwise", "gate": "summed", "down": "rowwise"}
    plan |= {"wide": "colwise_gathered", "head": "rowwise_scattered"}
    on_layouts(2, lambda name, parallel: train(name, parallel, Gated), {"run": TensorParallel(plan=plan)})
    assert_weights("run", plain_loop(Gated, EXAMPLES, 5, 4, SGD)[0], 1e-9)
    with pytest.raises(RunError, match=r"gradient of gate\.weight differs between ranks"):
        on_ranks(2, lambda: train("wrong", TensorParallel(plan=plan | {"gate": None}), Gated))


def test_a_wrong_plan_is_found_though_the_first_gradients_are_zero():
    def model():
        gated = Gated()
        nn.init.zeros_(gated.down.weight)
        return gated

    with pytest.raises(RunError, match=r"gradient of gate\.weight differs between ranks"):
        on_ranks(2, lambda: train("run", TensorParallel(plan={"up": "colwise", "down": "rowwise"}), model))
