"""Every layout computes what the plain loop computes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from framework import NextToken, Pad, Stage, Supervised, accuracy
from framework.data import FixedAccumulation
from framework.experiments.shakespeare.gpt import GPT
from framework.optim import BF16, FP16, FP32, Muon
from framework.parallel import FSDP
from tests.jobs import VOCABULARY, assert_weights, classifying, plain_loop, points, rows, sequences, weights
from tests.parallel.layouts import EXAMPLES, LAYOUTS, Stack, job, on_layouts

GPT_PLAN = {"blocks.*.qkv": "colwise", "blocks.*.out": "rowwise", "blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
ONE_OF_EACH = {name: LAYOUTS[2][name] for name in ("fsdp-by-block", "tensor", "1f1b")}


@torch.no_grad()
def plain_loss(model, examples):
    logits = torch.cat([model(example["tokens"][None])[0] for example in examples])
    return F.cross_entropy(logits, torch.cat([example["labels"] for example in examples])).item()


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_training_evaluation_and_prediction_match_the_plain_loop(ranks):
    tied = partial(Stack, tied=True)
    model, expected = plain_loop(tied, EXAMPLES, 13, 10, max_norm=0.3)
    held_out = {str(count): sequences(count, seed=count) for count in (1, 5, 101)}
    unseen = [{"tokens": (torch.arange(4) * number) % VOCABULARY} for number in range(15)]

    def train(name, parallel):
        data = {"val": held_out, "eval_batch_size": 40}
        job(name, parallel, tied, data=data, evaluate_every=None, accumulation=FixedAccumulation(ranks + 1)).run()
        job(f"{name}-out", parallel, tied, data={"predict": unseen}, source=f"{name}/weights").write_predictions()

    on_layouts(ranks, train)
    assert max(row["grad_norm"] for row in expected) > 0.3
    for name in LAYOUTS[ranks]:
        assert_weights(name, model, 1e-9)
        tied().load_state_dict(weights(name), strict=True)
        for row, reference in zip(rows(name, "lr"), expected, strict=True):
            assert {key: row[key] for key in reference} == pytest.approx(reference, abs=1e-9), name
        (scores,) = rows(name, "val/loss")
        for key, examples in held_out.items():
            assert scores[f"val/{key}/loss"] == pytest.approx(plain_loss(model, examples), abs=1e-9), name
        outputs = load_file(f"{name}-out/predictions/predictions.safetensors")["outputs"]
        torch.testing.assert_close(outputs, model(Pad()(unseen)["tokens"]), rtol=0, atol=1e-9)


def test_torchmetrics_objects_never_count_what_an_idle_rank_evaluates():
    from torchmetrics.classification import MulticlassAccuracy

    metrics = {"library": MulticlassAccuracy(3, average="micro"), "own": accuracy}
    settings = {"task": Supervised(F.cross_entropy, metrics), "data": {"val": points(10, 5)}, "log_every": 1}
    on_layouts(3, lambda name, parallel: classifying(parallel=parallel, duration=4, **settings).run(), {"": FSDP()})
    for name in ("train", "val"):
        found = rows(having=f"{name}/own")
        assert [row[f"{name}/library"] for row in found] == pytest.approx([row[f"{name}/own"] for row in found])


def test_the_shipped_gpt_matches_with_adamw_and_muon():
    def gpt():
        return GPT(VOCABULARY, context=12, width=16, layers=2, heads=4)

    def matrices_only():
        model = gpt()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim == 2)
        return model

    cases = {"adamw": (gpt, partial(torch.optim.AdamW, lr=0.01)), "muon": (matrices_only, partial(Muon, lr=0.01))}
    layouts = {"tensor": FSDP(tensor=2, plan=GPT_PLAN, blocks="blocks.*"), "pipeline": FSDP(pipeline=2)}

    def train(name, parallel):
        for case, (model, optimizer) in cases.items():
            job(f"{name}-{case}", parallel, model, optimizer=optimizer).run()

    on_layouts(4, train, layouts)
    for case, (make, optimizer) in cases.items():
        model, _ = plain_loop(
            make, EXAMPLES, 13, 10, lambda all, new=optimizer: new(p for p in all if p.requires_grad), 0.3
        )
        for name in layouts:
            assert_weights(f"{name}-{case}", model, 1e-9)


def test_lower_precisions_follow_the_plain_loop():
    sgd = partial(torch.optim.SGD, lr=0.3, momentum=0.5)
    precisions = {
        "fp32": (FP32(), 1e-5),
        "bf16": (BF16(), 5e-3),
        "fp16": (FP16(initial_scale=64), 1e-3),
        "mixed": (FP32(weights="bf16", gradients="fp32", layers={"LayerNorm": "fp32"}), 2e-2),
    }

    def train(name, parallel):
        for case, (precision, _) in precisions.items():
            job(f"{name}-{case}", parallel, steps=3, precision=precision, optimizer=sgd).run()

    on_layouts(2, train, ONE_OF_EACH)
    model, expected = plain_loop(Stack, EXAMPLES, 13, 3, sgd, 0.3)
    for name in ONE_OF_EACH:
        for case, (_, tolerance) in precisions.items():
            found = weights(f"{name}-{case}")
            torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=tolerance, check_dtype=False)
            norms = [row["grad_norm"] for row in rows(f"{name}-{case}")]
            assert norms == pytest.approx([row["grad_norm"] for row in expected], rel=5 * tolerance), (name, case)
        mixed = weights(f"{name}-mixed")
        assert (mixed["blocks.0.norm.weight"].dtype, mixed["head.weight"].dtype) == (torch.float32, torch.bfloat16)


def test_a_later_stage_trains_what_an_earlier_one_froze():
    early = ("embedding", "blocks.0", "blocks.1", "blocks.2.up")
    stages = {"head": Stage(3, freeze=early), "all": Stage(3, freeze="head")}
    on_layouts(2, lambda name, parallel: job(name, parallel, stages=stages).run().status, ONE_OF_EACH)

    torch.manual_seed(0)
    model = Stack().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(6):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(early if step < 3 else "head"))
        loss = NextToken()(model, Pad()(EXAMPLES[step % 3 * 13 :][:13]))
        optimizer.zero_grad()
        (loss.total / loss.weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    for name in ONE_OF_EACH:
        assert_weights(name, model, 1e-9)
