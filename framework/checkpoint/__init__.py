"""Run state on disk, and weights in and out."""
