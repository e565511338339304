"""Saving and restoring a run's state, and loading and exporting a model's weights."""
