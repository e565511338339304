"""Hydra takes a launcher only from this namespace."""

from framework.launch.plugins import SweepLauncher


class ForkLauncher(SweepLauncher):
    pass
