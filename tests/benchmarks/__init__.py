"""The framework beside its peers: `python -m tests.benchmarks --help`."""
