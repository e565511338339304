"""The shipped experiments. A wheel holds them here; in a checkout they are the top-level folder."""

from framework.config import SHIPPED

__path__ = [str(SHIPPED)]
