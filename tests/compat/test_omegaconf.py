"""What the private parts of OmegaConf must do."""

import pytest
import yaml
from omegaconf import OmegaConf

from framework.compat.omegaconf import dump_yaml, full_key, load_yaml, temporary_resolvers


def test_yaml_is_read_as_omegaconf_reads_it_but_is_not_made_a_mapping():
    assert load_yaml("lr: 1e-3\nday: 2020-01-01") == {"lr": 0.001, "day": "2020-01-01"}
    assert [load_yaml(""), load_yaml("word")] == [None, "word"]
    with pytest.raises(yaml.YAMLError, match="duplicate key"):
        load_yaml("a: 1\na: 2")


def test_yaml_is_written_as_omegaconf_writes_it():
    config = {"z": "1e3", "a": ["yes", 1e-3, None], "note": "café"}
    assert dump_yaml(config) == OmegaConf.to_yaml(config)
    assert load_yaml(dump_yaml(config)) == config


def test_a_resolver_learns_its_nodes_key():
    with temporary_resolvers({"where": lambda *, _node_: full_key(_node_)}):
        assert OmegaConf.create({"a": [{"b": "${where:}"}]}).a[0].b == "a[0].b"


def test_resolvers_are_as_before_after_the_block(monkeypatch):
    monkeypatch.setenv("WORD", "real")
    config = OmegaConf.create({"word": "${oc.env:WORD}"})
    with pytest.raises(KeyError), temporary_resolvers({"oc.env": str.title, "added": str.title}):
        assert config.word == "Word"
        raise KeyError
    assert config.word == "real"
    assert not OmegaConf.has_resolver("added")
