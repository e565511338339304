"""Every private name of another library that the framework relies on. Look here first when a version changes.

Each name has a test in `tests/compat` that pins what it does, and a fallback where the library offers one.
"""
