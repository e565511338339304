"""The same update on any layout."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from framework import Data, Loss, RunError, Runner, Schedule, Supervised
from framework.data import AutoAccumulation, FixedAccumulation, MicroBatchAccumulation
from framework.optim import BF16, FP16, FP32, FP64, ClipNorm, ClipPerGroup, ClipValue
from framework.parallel import DDP, FSDP
from tests.jobs import (
    Tagger,
    assert_weights,
    classifying,
    network,
    plain_loop,
    points,
    result,
    rows,
    run_in_pieces,
    sequences,
    tag,
    tagging,
    weights,
)
from tests.processes import on_ranks

# One message for everything, and torch's DDP with a bucket for nearly every parameter.
BOTH_REDUCTIONS = pytest.mark.parametrize("parallel", [DDP(), DDP(bucket_mb=1e-4)], ids=["packet", "buckets"])

ALONE_AND_SHARDED = pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "fsdp"])


@BOTH_REDUCTIONS
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_split_matches_the_full_batch_loop(ranks, parallel):
    examples = sequences(41)  # three batches of 13, then one that is smaller than the rank count
    model, expected = plain_loop(Tagger, examples, 13, 20, max_norm=0.3)

    def train():
        for steps in (1, 2, 3, 4):
            options = {"accumulation": FixedAccumulation(steps), "clipping": ClipNorm(0.3), "parallel": parallel}
            tagging(examples, 13, 20, f"run{steps}", **options).run()

    on_ranks(ranks, train)
    assert max(row["grad_norm"] for row in expected) > 0.3
    for steps in (1, 2, 3, 4):
        assert_weights(f"run{steps}", model, 1e-10)
        for row, reference in zip(rows(f"run{steps}"), expected, strict=True):
            assert {key: row[key] for key in reference} == pytest.approx(reference, abs=1e-10)


def test_uneven_and_empty_microbatches_give_the_full_batch_gradient():
    examples = [{"tokens": torch.arange(n) % 11, "labels": torch.arange(n) % 7} for n in (1, 9, 3)]
    examples[2]["labels"].fill_(-100)
    model, _ = plain_loop(Tagger, examples, 3, 2, partial(torch.optim.SGD, lr=1.0), max_norm=1e9)
    options = {"optimizer": partial(torch.optim.SGD, lr=1.0), "clipping": None}
    tagging(examples, 3, 2, accumulation=MicroBatchAccumulation(1), **options).run()
    assert_weights("run", model, 1e-12)


def test_rates_and_steps_do_not_depend_on_the_split():
    schedule = Schedule(0.1).then("25%", to=1).then("rest", to=0, curve="cosine")
    for ranks, steps in [(1, 1), (1, 4), (3, 2)]:
        job = tagging(
            sequences(30), 12, "3epochs", f"{ranks}x{steps}", scheduler=schedule, accumulation=FixedAccumulation(steps)
        )
        on_ranks(ranks, job.run)
    rates = [[(row["step"], row["lr"]) for row in rows(name)] for name in ("1x1", "1x4", "3x2")]
    assert len(rates[0]) == 9
    assert rates[0] == rates[1] == rates[2]


@pytest.mark.parametrize(("precision", "tolerance"), [(FP32(), 1e-5), (FP16(initial_scale=256), 0.01), (BF16(), 0.05)])
def test_the_norm_is_unscaled_and_clipped_once(precision, tolerance):
    examples, sgd = sequences(12), partial(torch.optim.SGD, lr=1.0)
    model, expected = plain_loop(Tagger, examples, 12, 1, sgd, max_norm=0.1)
    options = {
        "precision": precision,
        "accumulation": FixedAccumulation(3),
        "clipping": ClipNorm(0.1),
        "optimizer": sgd,
    }
    on_ranks(2, tagging(examples, 12, 1, **options).run)
    assert rows()[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=tolerance)
    assert_weights("run", model.float(), 0.1 * tolerance)


@pytest.mark.parametrize("kind", ["value", "per_group", "inf"])
def test_other_clipping_matches_torch(kind):
    examples = sequences(6)
    torch.manual_seed(0)
    model = Tagger().double()
    loss = sum(F.cross_entropy(model(each["tokens"]), each["labels"], reduction="sum") for each in examples)
    (loss / sum(len(each["labels"]) for each in examples)).backward()
    if kind == "value":
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif kind == "inf":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, float("inf"))
    else:
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)
        nn.utils.clip_grad_norm_([p for name, p in model.named_parameters() if "head" not in name], 0.01)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    clipping = {"value": ClipValue(0.01), "per_group": ClipPerGroup(0.01), "inf": ClipNorm(0.01, "inf")}[kind]
    options = {
        "optimizer": partial(torch.optim.SGD, lr=1.0),
        "groups": {"head": {}},
        "accumulation": FixedAccumulation(2),
    }
    tagging(examples, 6, 1, clipping=clipping, **options).run()
    assert_weights("run", model, 1e-12)


@BOTH_REDUCTIONS
@pytest.mark.parametrize("precision", [FP32(), BF16(), FP16(initial_scale=1024)], ids=["fp32", "bf16", "fp16"])
def test_a_nan_on_one_rank_leaves_no_trace(precision, parallel):
    inputs, targets = points(36).tensors
    poisoned = inputs.clone()
    poisoned[[11, 29], 0] = torch.nan  # in the first and third of four steps, on the last rank
    poisoned, kept = (
        torch.cat([poisoned[6:12], inputs[:6], poisoned[24:30], inputs[12:18]]),
        [*range(6), *range(12, 18)],
    )
    labels = torch.cat([targets[6:12], targets[:6], targets[24:30], targets[12:18]])

    def train():
        for optimizer in (
            partial(torch.optim.AdamW, lr=0.1),
            partial(torch.optim.SGD, lr=0.1, momentum=0.9),
            torch.optim.RMSprop,
        ):
            options = {
                "model": partial(network, 0, True),
                "optimizer": optimizer,
                "precision": precision,
                "parallel": parallel,
            }
            options["scheduler"] = Schedule(0.1).then(2, to=1)
            name = getattr(optimizer, "func", optimizer).__name__
            for folder, data, steps in [("bad", (poisoned, labels), 4), ("good", (inputs[kept], targets[kept]), 2)]:
                batches = {"train": TensorDataset(*data), "batch_size": 6, "shuffle": False}
                classifying(f"{folder}-{name}", data=batches, duration=steps, **options).run()

    on_ranks(3, train)
    for name in ("AdamW", "SGD", "RMSprop"):
        assert_weights(f"bad-{name}", f"good-{name}", 1e-3 if isinstance(precision, FP16) else 0)
        assert (result(f"bad-{name}")["skipped"], result(f"bad-{name}")["updates"]) == (2, 2)
        assert result(f"bad-{name}")["metrics"]["train/loss"] is not None
        assert "Step 1 was skipped" in Path(f"bad-{name}/run.log").read_text()


def test_zero_weight_is_skipped_and_counted():
    examples = sequences(4)
    for example in examples[:2]:
        example["labels"].fill_(-100)
    model, _ = plain_loop(Tagger, examples[2:], 2, 2)
    assert tagging(examples, 2, 4).run().skipped == 2
    assert_weights("run", model, 1e-12)


def test_nan_on_every_step_fails_soon_with_finite_checkpoints():
    calls = []

    def diverging(model, batch):
        calls.append(1)
        return F.cross_entropy(model(batch[0]), batch[1]) * (torch.nan if len(calls) > 5 else 1)

    with pytest.raises(RunError, match="not finite in 20 steps in a row, up to step 25"):
        classifying(task=diverging, duration=10_000, checkpoint_every=4, data={"val": None}).run()
    assert len(calls) <= 50
    assert result()["status"] == "failed"
    files = list(Path("run/checkpoints").glob("*/*.safetensors"))
    assert files
    assert all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())


def test_a_short_run_of_nothing_but_nan_fails():
    with pytest.raises(RunError, match="All 3 updates were skipped"):
        classifying(task=lambda model, batch: model(batch[0]).mean() * torch.nan, duration=3).run()


def test_weights_that_overflow_are_never_saved():
    with pytest.raises(RunError, match="no longer finite"):
        classifying(
            optimizer=partial(torch.optim.SGD, lr=1e38),
            duration=1,
            clipping=None,
            task=lambda model, batch: model(batch[0]).mean() * 1e5,
        ).run()
    assert not list(Path("run/checkpoints").glob("step-*"))


def test_the_loss_scale_may_descend_for_longer_than_the_limit():
    outcome = classifying(precision=FP16(initial_scale=2.0**44), duration=45).run()
    assert outcome.skipped > 20
    assert outcome.updates > 5


class Patchy(nn.Module):
    """Has frozen, tied, unused and sometimes-used parameters."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen, self.rare, self.unused = (
            nn.Embedding(11, 8),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        )
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.frozen(self.embedding(tokens))
        if (tokens == 10).any():
            hidden = hidden + self.rare(hidden) * (tokens == 10)[..., None]
        return self.head(hidden)


@BOTH_REDUCTIONS
@pytest.mark.parametrize("ranks", [1, 3])
def test_frozen_tied_and_unused_parameters_act_as_in_torch(ranks, parallel):
    examples = sequences(24, longest=2)
    used = [any((each["tokens"] == 10).any() for each in examples[at : at + 4]) for at in range(0, 24, 4)]
    assert set(used) == {True, False}
    adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
    model, _ = plain_loop(Patchy, examples, 4, 12, adamw)
    options = {"model": Patchy, "optimizer": adamw, "parallel": parallel, "accumulation": FixedAccumulation(2)}
    on_ranks(ranks, lambda: run_in_pieces(partial(tagging, examples, 4, 12, **options), 1, 7))
    assert_weights("run", model, 1e-10)


@ALONE_AND_SHARDED
def test_a_backbone_in_eval_mode_stays_there(ranks):
    def train():
        model = network(batch_norm=True)
        model[1].eval().requires_grad_(False)
        classifying(model=model, evaluate_every=2, parallel=FSDP()).run()
        return [layer.training for layer in model]

    assert on_ranks(ranks, train) == [[True, False, True, True, True]] * ranks
    assert weights()["1.num_batches_tracked"] == 0


Pair = namedtuple("Pair", "inputs name")


@dataclass(frozen=True)
class Extra:
    offset: torch.Tensor
    note: str | None


@ALONE_AND_SHARDED
def test_tensors_in_any_container_are_cast_and_the_rest_passes_through(ranks):
    from transformers import BatchEncoding

    def example(index):
        encoded = BatchEncoding({"ids": torch.tensor([index]), "soft": torch.ones(1)})
        return {
            "pair": Pair(torch.ones(4), f"n{index}"),
            "extra": Extra(torch.ones(1), None),
            "encoded": encoded,
            "count": index,
        }

    def task(model, batch):
        assert batch["pair"].name == ["n0", "n1"]
        assert batch["extra"].note == [None, None]
        assert isinstance(batch["encoded"], BatchEncoding)
        assert batch["extra"].offset.dtype == batch["encoded"]["soft"].dtype == torch.float64
        assert batch["encoded"]["ids"].dtype == batch["count"].dtype == torch.int64
        return model(batch["pair"].inputs).mean()

    data = {"train": [example(0), example(1)] * ranks, "val": None, "shuffle": False}
    job = classifying(task=task, data=data, precision=FP64(), duration=1, parallel=FSDP())
    assert on_ranks(ranks, job.run)[0].updates == 1


def sparse_tagger():
    model = Tagger()
    model.embedding.sparse = True
    return model


@pytest.mark.parametrize("ranks", [1, 3])
def test_sparse_gradients_and_unfused_optimizers(ranks):
    examples = sequences(14)
    cases = {"sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9), "adagrad": partial(torch.optim.Adagrad, lr=0.1)}

    def train():
        for name, optimizer in cases.items():
            options = {
                "model": sparse_tagger,
                "optimizer": optimizer,
                "clipping": ClipNorm(0.3),
                "accumulation": FixedAccumulation(2),
            }
            run_in_pieces(partial(tagging, examples, 6, 6, name, **options), 2)

    on_ranks(ranks, train)
    for name, optimizer in cases.items():
        assert_weights(name, plain_loop(Tagger, examples, 6, 6, optimizer, max_norm=0.3)[0], 1e-9)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda model, batch: Loss(F.cross_entropy(model(batch[0]), batch[1]), len(batch[1])), "is a mean"),
        (lambda model, batch: Loss(model(batch[0]).square().mean(), len(batch[1])), "is a mean"),
        (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), "bare sum"),
        (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"), r"shape \(8,\)"),
        (lambda model, batch: None, "returned nothing"),
        (lambda model, batch: (model(batch[0]).sum(), 8), "returned a tuple"),
    ],
)
@ALONE_AND_SHARDED
def test_a_malformed_loss_is_shown_the_right_form(task, message, ranks):
    with pytest.raises(RunError, match=f"{message}.*Return Loss"):
        on_ranks(ranks, classifying(task=task, data={"batch_size": 8 * ranks}, parallel=FSDP()).run)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64), label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.NLLLoss(torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64), ignore_index=2),
        partial(F.cross_entropy, ignore_index=0),
        nn.MultiMarginLoss(),
    ],
)
@ALONE_AND_SHARDED
def test_supervised_derives_the_true_weight(criterion, ranks):
    inputs, targets = points(11).tensors
    torch.manual_seed(0)
    model = network(0).double()
    criterion(model(inputs.double()), targets).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    options = {"optimizer": partial(torch.optim.SGD, lr=1.0), "precision": FP64(), "clipping": None, "duration": 1}
    data = Data(TensorDataset(inputs, targets), batch_size=11)
    options |= {"accumulation": FixedAccumulation(4), "parallel": FSDP(), "device": "cpu", "directory": "run"}
    on_ranks(ranks, Runner(partial(network, 0), Supervised(criterion), data, **options).run)
    assert_weights("run", model, 1e-12)


@BOTH_REDUCTIONS
@pytest.mark.parametrize("ranks", [1, 2])
def test_auto_accumulation_halves_until_it_fits(ranks, parallel):
    def hungry(model, batch):
        if len(batch["tokens"]) > 3 and (ranks == 1 or dist.get_rank() == 1):
            torch.empty(2**60, dtype=torch.uint8)
        return tag(model, batch)

    examples = sequences(48)
    job = partial(tagging, examples, 24, 5, task=hungry, accumulation=AutoAccumulation(), parallel=parallel)
    on_ranks(ranks, lambda: run_in_pieces(job, 2))
    assert_weights("run", plain_loop(Tagger, examples, 24, 5)[0], 1e-10)
    assert Path("run/run.log").read_text().count("now hold 3 examples") == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_can_be_wider_than_their_weights(ranks):
    class Watch:
        def on_gradients_unscaled(self, event):
            assert {(p.dtype, p.grad.dtype) for p in event.model.parameters()} == {(torch.bfloat16, torch.float32)}

    options = {
        "precision": BF16(weights="bf16", gradients="fp32"),
        "accumulation": FixedAccumulation(2),
        "duration": 40,
    }
    on_ranks(ranks, classifying(callbacks=[Watch()], log_every=10, **options).run)
    losses = [row["train/loss"] for row in rows(having="train/loss")]
    assert losses[-1] < 0.9 * losses[0]
