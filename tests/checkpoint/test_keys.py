import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from framework import ConfigError
from framework.checkpoint.keys import check_rules, map_keys
from framework.checkpoint.weights import read_weights


def mapped(tensors, *rules):
    found = map_keys(tensors, {f"rule{number}": rule for number, rule in enumerate(rules)})
    return {name: tensor[()] for name, tensor in found.items()}


def ones(*names):
    return {name: torch.full((2, 3), float(number)) for number, name in enumerate(names)}


def draw_rule(rng, layers, prefix, fresh):
    """A rule, which is also carried out with torch on `layers`: for each kind of tensor, one per layer."""
    kind = rng.choice(sorted(layers))
    tensors, pattern, target = layers[kind], f"{prefix}layers.*.{kind}", f"{prefix}layers.*.{fresh}"
    dim = rng.randrange(-tensors[0].ndim, tensors[0].ndim)
    partner = next((each for each in layers if each != kind and layers[each][0].shape == tensors[0].shape), None)
    action = rng.choice(["transpose", "split", "select", "rename", *["stack", "concat"] * 2])
    if action == "transpose":
        layers[kind] = [tensor.transpose(-1, -2) for tensor in tensors]
        return {"transpose": pattern}
    if action == "select" and len(layers) > 1:
        del layers[kind]
        return {"select": f"!{pattern}"}
    del layers[kind]
    if action == "split" and (length := tensors[0].shape[dim]) > 1:
        cut = rng.randrange(1, length)
        layers[f"{fresh}a"] = [tensor.narrow(dim, 0, cut) for tensor in tensors]
        layers[f"{fresh}b"] = [tensor.narrow(dim, cut, length - cut) for tensor in tensors]
        sizes = {} if 2 * cut == length else {"sizes": [cut, length - cut]}
        return {"split": pattern, "to": [f"{target}a", f"{target}b"], "dim": dim, **sizes}
    if action in ("stack", "concat") and partner:
        join = torch.stack if action == "stack" else torch.cat
        layers[fresh] = [join(pair, dim) for pair in zip(tensors, layers.pop(partner))]
        return {action: [pattern, f"{prefix}layers.*.{partner}"], "to": target, "dim": dim}
    layers[fresh] = tensors
    return {"rename": pattern, "to": target}


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_rules_gives_what_torch_gives(seed):
    def named(layers, prefix=""):
        return {f"{prefix}layers.{n}.{kind}": each for kind, listed in layers.items() for n, each in enumerate(listed)}

    rng, prefix, rules = random.Random(seed), "", {}
    torch.manual_seed(seed)
    shape = rng.choice([(4, 4), (2, 6), (3, 2, 4)])
    layers = {kind: [torch.randn(shape) for _ in range(2)] for kind in "qkvo"}
    save_file(named(layers), "stored.safetensors")
    for number in range(6):
        if rng.random() < 0.15:
            rules[number], prefix = {"prefix": "outer."}, f"outer.{prefix}"
        else:
            rules[number] = draw_rule(rng, layers, prefix, f"made{number}")
    found, expected = map_keys(read_weights(Path("stored.safetensors")), rules), named(layers, prefix)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        region = tuple(slice(rng.randrange(size), size) for size in tensor.shape)  # as a rank reads its shard
        assert found[name].shape == tensor.shape
        assert found[name][()].equal(tensor) and found[name][region].equal(tensor[region])


def test_parts_are_stacked_by_number_and_not_by_alphabet():
    tensors = ones(*(f"layers.{layer}.experts.{expert}.w" for layer in range(2) for expert in range(12)))
    found = mapped(dict(sorted(tensors.items())), {"stack": "layers.*.experts.*.w", "to": "layers.*.w"})
    assert found["layers.1.w"][:, 0, 0].tolist() == list(range(12, 24))


def test_a_module_is_renamed_with_all_that_is_in_it():
    tensors = ones("module.fc.weight", "module.fc.bias", "module.fc2.weight")
    found = mapped(tensors, {"rename": "module", "to": ""}, {"rename": "fc", "to": "head"}, None)
    assert {name: tensor[0, 0] for name, tensor in found.items()} == {"head.weight": 0, "head.bias": 1, "fc2.weight": 2}


def test_select_keeps_what_matches_and_takes_some_out_again():
    assert mapped(ones("a.w", "a.b", "c.w"), {"select": ["a", "!*.b"]}).keys() == {"a.w"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"rename": "a.x", "to": "c"}, r"rule0: no tensor matches 'a.x'. Did you mean a.w\?"),
        ({"select": "c"}, "no tensor matches 'c'"),
        ({"rename": "a", "to": "b"}, "two tensors would be named b.w"),
        ({"rename": "a", "to": "*"}, "more stars"),
        ({"split": "a.w", "to": ["x", "y"], "dim": 1}, "a.w is 3 long in dimension 1"),
        ({"split": "a.w", "to": ["x", "y"], "dim": 5}, "rule0: .*out of range"),
        ({"concat": ["*.w", "*.bias"], "to": "*.both"}, "a.both has no part that matches"),
        ({"stack": "b.*", "to": "all"}, "rule0: "),
        ({"transpose": "b"}, "b.bias has fewer than two dimensions"),
    ],
)
def test_a_rule_that_cannot_be_applied_is_named(rule, message):
    with pytest.raises(ConfigError, match=message):
        mapped(ones("a.w", "b.w") | {"b.bias": torch.zeros(3)}, rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"renam": "a", "to": "b"}, "exactly one of: rename"),
        ({"prefix": "a.", "select": "b"}, "exactly one of"),
        ({"rename": "a"}, "load.keys.mine.to must be a name"),
        ({"select": []}, "load.keys.mine.select must be a name or a list"),
        ({"stack": "a", "to": "b", "dims": 1}, r"load.keys.mine.dims is not a setting of stack. Did you mean dim\?"),
    ],
)
def test_a_malformed_rule_is_refused_before_anything_is_read(rule, message):
    with pytest.raises(ConfigError, match=message):
        check_rules({"mine": rule})


def test_any_rule_is_refused_by_name_or_gives_tensors_of_the_shapes_it_claims():
    draw = random.Random(0)
    tensors = {f"layers.{n}.{kind}": torch.randn(4, 6) for n in range(2) for kind in "qk"} | {"bias": torch.ones(6)}
    patterns = ["layers.*.q", "layers.*", "layers", "*", "bias", "!bias", "", "(", 7, ["layers.*.q", "layers.*.k"], []]
    targets = ["new", "new.*", "*.*.*", "", "bias", 3, ["a.*", "b.*"], ["a", "a"], None]
    extras = {"dim": [0, 1, -1, 5, "x", None, 0.5], "sizes": [[1, 3], [2, 4], [5, -1], [], "ab", 4, [2.0, 2.0]]}
    applied = 0
    for _ in range(1500):
        action = draw.choice(["rename", "prefix", "select", "transpose", "stack", "concat", "split"])
        rule = {action: draw.choice(patterns)}
        if action in ("rename", "stack", "concat", "split"):
            rule["to"] = draw.choice(targets)
        rule |= {key: draw.choice(values) for key, values in extras.items() if draw.random() < 0.2}
        try:
            found = map_keys(tensors, {"rule": rule})
        except ConfigError as error:
            assert "load.keys.rule" in str(error)
            continue
        applied += 1
        assert all(tuple(each[()].shape) == tuple(each.shape) for each in found.values()), rule
        if action != "select":  # no other rule may lose a number
            assert {*torch.cat([each[()].flatten() for each in found.values()]).tolist()} == {
                *torch.cat([each.flatten() for each in tensors.values()]).tolist()
            }, rule
    assert applied > 200
