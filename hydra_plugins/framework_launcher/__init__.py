"""Hydra takes a launcher only from the `hydra_plugins` namespace."""

from framework.sweep.search import SearchLauncher


class ForkLauncher(SearchLauncher):
    """The `_target_` of `hydra/launcher=fork`, the default launcher."""
