"""The command line of `python -m framework.run`: its arguments, the choice of a directory, and dry runs."""
