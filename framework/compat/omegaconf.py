"""The private parts of OmegaConf. They are apart from Hydra's, because reading a stored config needs no Hydra."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml
from omegaconf import Node, OmegaConf
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader
from omegaconf.basecontainer import BaseContainer


def load_yaml(text: str) -> Any:
    """Parse YAML as OmegaConf does, so that `1e-3` is a number and a duplicate key is an error.

    `OmegaConf.load` would turn an empty file or a bare word into a mapping, and so hide that a file is damaged.
    """
    return yaml.load(text, Loader=get_yaml_loader())


def dump_yaml(config: Mapping[str, Any]) -> str:
    """Write YAML that `load_yaml` reads back the same. `OmegaConf.to_yaml` would add 5 ms to each job of a sweep."""
    return yaml.dump(config, Dumper=get_omega_conf_dumper(), sort_keys=False, allow_unicode=True)


def full_key(node: Node) -> str:
    """The dotted key of the node that a resolver is given as `_node_`. A node has no public way to say it."""
    return node._get_full_key(None)


@contextmanager
def temporary_resolvers(resolvers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Use these resolvers inside the block. OmegaConf can replace a resolver, but does not give out the old one."""
    before = dict(BaseContainer._resolvers)
    try:
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)
        yield
    finally:
        for name in resolvers:
            OmegaConf.clear_resolver(name)
        BaseContainer._resolvers.update(before)
