from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from framework import ConfigError, Objective, load_weights
from framework.checkpoint.weights import INDEX, read_weights
from framework.optim import BF16, FP32
from framework.parallel import FSDP
from tests.jobs import (
    InterruptAt,
    Tagger,
    assert_weights,
    classifying,
    network,
    points,
    result,
    rows,
    sequences,
    tagging,
    weights,
)
from tests.processes import cli, on_ranks, process_groups

STILL = partial(torch.optim.SGD, lr=0.0)


def loaded(source, directory="second", **settings):
    """The weights that a run begins with."""
    classifying(directory, source=source, duration=1, optimizer=STILL, seed=5, **settings).run()
    return weights(directory)


def same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("inside", ["", "checkpoints/step-000012", "weights", "weights/model.safetensors"])
def test_a_run_starts_from_any_form_of_another_and_leaves_it_alone(inside):
    classifying().run()
    before = contents("run")
    same(loaded(Path("run", inside), checkpoint_use="last"), weights())
    assert contents("run") == before


def test_shards_that_a_run_exports_are_a_source():
    classifying("whole").run()
    classifying(export_shard_gb=1e-7).run()
    assert len(list(Path("run/weights").glob("model-*-of-*.safetensors"))) > 1 and Path("run/weights", INDEX).exists()
    same(loaded("run/weights"), weights("whole"))


@pytest.mark.parametrize(("use", "step"), [("best", 4), ("last", 12)])
def test_the_best_checkpoint_is_used_unless_the_last_is_chosen(use, step):
    classifying(objective=Objective("val/loss", "max"), evaluate_every=4).run()
    outcome = classifying("scored", source="run", checkpoint_use=use).evaluate()
    scores = {row["step"]: row["val/loss"] for row in rows(having="val/loss")}
    assert outcome.metrics["val/loss"] == scores[step]
    assert outcome.weights == f"the {use} checkpoint (step {step}) of run"


def test_all_that_does_not_fit_is_named_at_once():
    stored = network().state_dict() | {"0.weight": torch.ones(8, 5), "spare": torch.ones(1)}
    del stored["4.bias"]
    save_file(stored, "odd.safetensors")
    with pytest.raises(ConfigError) as caught:
        loaded("odd.safetensors")
    assert str(caught.value).splitlines()[1:] == [
        "  Missing: 4.bias",
        "  Left over: spare",
        "  Of another shape: 0.weight is (8, 5), not (8, 4)",
    ]


def test_a_new_head_keeps_its_initial_weights():
    stored = network().state_dict() | {"4.weight": torch.ones(99, 8)}
    save_file(stored, "old.safetensors")
    found = loaded("old.safetensors", load_keys={"body": {"select": "!4"}}, load_missing="4")
    torch.manual_seed(5)
    same(found, network().state_dict() | {name: stored[name] for name in ("0.weight", "0.bias")})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "a.safetensors", "load_missing": "4.wieght"}, r"load.missing: .*Did you mean 4.weight\?"),
        ({"load_keys": {"old": {"prefix": "a."}}}, "no effect without a source"),
        ({"source": "run"}, "its own source"),
        ({"freeze": "4.wieght"}, r"freeze: .*Did you mean 4.weight\?"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    save_file(network().state_dict(), "a.safetensors")
    with pytest.raises(ConfigError, match=message):
        classifying(**settings).run()


def tied():
    model = Tagger()
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("left_out", ["head.weight", "embedding.weight", None])
def test_tied_weights_load_under_either_name_or_both(left_out):
    model = tied().double()
    save_file({name: each.clone() for name, each in model.state_dict().items() if name != left_out}, "a.safetensors")
    tagging(sequences(4), 4, 1, model=tied, source="a.safetensors", optimizer=STILL, seed=5).run()
    assert_weights("run", model)


def test_different_weights_are_not_loaded_into_tied_ones():
    save_file(Tagger().state_dict(), "a.safetensors")
    with pytest.raises(ConfigError, match="Tied in the model, but different here"):
        tagging(sequences(4), 4, 1, model=tied, source="a.safetensors").run()


def test_mapped_weights_load_into_a_sharded_model_and_come_out_whole():
    model = Tagger().double()
    stored = {f"old.{name}": tensor for name, tensor in model.state_dict().items()}
    stored["old.head.weight"] = stored["old.head.weight"].T.contiguous()
    save_file(stored, "a.safetensors")
    rules = {"strip": {"rename": "old", "to": ""}, "turn": {"transpose": "head.weight"}}
    settings = {"source": "a.safetensors", "load_keys": rules, "optimizer": STILL, "export_shard_gb": 1e-6}
    on_ranks(3, lambda: tagging(sequences(4), 4, 1, parallel=FSDP(), seed=5, **settings).run().status)
    same({name: each[()] for name, each in read_weights(Path("run/weights")).items()}, model.state_dict())


def test_frozen_parameters_stay_as_loaded_and_the_rest_trains():
    save_file(stored := network().state_dict(), "base.safetensors")
    classifying(source="base.safetensors", freeze=["*", "!4.weight"]).run()
    assert [name for name, tensor in weights().items() if not tensor.equal(stored[name])] == ["4.weight"]


def test_a_run_that_saves_only_what_it_trains_resumes_and_is_a_source():
    model = partial(network, batch_norm=True)
    save_file(model().state_dict(), "base.safetensors")
    job = partial(classifying, model=model, source="base.safetensors", freeze="0")
    job("whole").run()
    assert job(checkpoint_trainable_only=True, callbacks=[InterruptAt(5)]).run().status == "interrupted"
    job(checkpoint_trainable_only=True).run()
    same(weights(), {name: tensor for name, tensor in weights("whole").items() if not name.startswith("0.")})
    scoring = partial(classifying, "scored", model=model, checkpoint_use="last")
    with pytest.raises(ConfigError, match=r"source=\[BASE,DIR\]"):
        scoring(source="run").evaluate()
    outcome = scoring(source=["base.safetensors", "run"]).evaluate()
    assert outcome.metrics["val/loss"] == result("whole")["metrics"]["val/loss"]


def test_frozen_weights_that_were_neither_loaded_nor_saved_bring_a_warning_under_another_seed():
    classifying(freeze="0", checkpoint_trainable_only=True).run()
    for seed in (0, 1):
        classifying(f"seed{seed}", source="run", seed=seed).evaluate()
        assert ("set seed=0" in Path(f"seed{seed}/run.log").read_text()) == bool(seed)


def test_the_hook_adds_to_the_finished_files():
    def hook(model, directory):
        (directory / "names.txt").write_text(" ".join(sorted(load_file(directory / "model.safetensors"))))

    classifying(export_hook=hook).run()
    assert Path("run/weights/names.txt").read_text() == "0.bias 0.weight 4.bias 4.weight"


def test_weights_are_loaded_trained_and_exported_in_the_dtype_of_their_layer():
    save_file(stored := Tagger().state_dict(), "a.safetensors")
    precision = BF16(weights="bf16", layers={"LayerNorm": "fp32"})
    tagging(sequences(4), 4, 2, source="a.safetensors", precision=precision, freeze="hidden").run()
    found = weights()
    assert {name for name, each in found.items() if each.dtype != torch.bfloat16} == {"norm.weight", "norm.bias"}
    assert found["hidden.weight"].equal(stored["hidden.weight"].bfloat16())
    assert found["norm.bias"].dtype == torch.float32 and not found["norm.bias"].equal(stored["norm.bias"])


def test_gradients_are_kept_in_the_dtype_that_is_set():
    model, seen = network(), set()
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.add((weight.dtype, weight.grad.dtype)))
    before = model[0].weight.detach().bfloat16()
    classifying(model=model, precision=FP32(weights="bf16", gradients="fp32"), duration=2).run()
    assert seen == {(torch.bfloat16, torch.float32)} and not weights()["0.weight"].equal(before)


def test_the_command_line_maps_freezes_and_chains_sources():
    short = ["duration=2", "tracker=none", "model.width=8", "evaluate.every=null"]
    cli(*short, "hydra.run.dir=first")
    first = weights("first")
    save_file({f"module.{name}": tensor for name, tensor in first.items()}, "wrapped.safetensors")
    second = [*short, "source=wrapped.safetensors", "freeze=[0]", "checkpoint.trainable_only=true"]
    assert "Left over: module.0.bias" in cli(*second, "hydra.run.dir=refused", status=2)
    cli(*second, "+load.keys.strip={rename: module, to: ''}", "seed=1", "hydra.run.dir=second")
    assert weights("second").keys() == {name for name in first if not name.startswith("0.")}
    cli("mode=evaluate", "source=second", "hydra.run.dir=scored")
    assert result("scored")["metrics"]["val/loss"] == result("second")["metrics"]["val/loss"]
    cli("source=second", "hydra.run.dir=third", "checkpoint.trainable_only=false")
    assert weights("third")["0.weight"].equal(first["0.weight"])


def test_the_best_weights_load_into_the_plain_model():
    ascending = partial(torch.optim.SGD, lr=0.1, maximize=True)  # so that the best step is not the last
    outcome = classifying(optimizer=ascending, duration=4, evaluate_every=1).run()
    model, (inputs, targets) = network().eval(), points(9, 1).tensors
    model.load_state_dict(load_weights("run"))
    assert outcome.best["step"] < 4
    assert F.cross_entropy(model(inputs), targets).item() == pytest.approx(outcome.best["value"])
    for last in (load_weights("run", "last"), load_weights("run/checkpoints/step-000004")):
        torch.testing.assert_close(last, weights(), rtol=0, atol=0)


def test_loading_weights_in_a_process_group_leaves_no_group_behind():
    classifying(duration=2).run()

    def main():
        before = process_groups()
        torch.testing.assert_close(load_weights("run", "last"), weights(), rtol=0, atol=0)
        assert process_groups() == before
        with pytest.raises(ConfigError, match="no checkpoint yet"):
            load_weights("elsewhere")
        assert process_groups() == before

    on_ranks(2, main)
