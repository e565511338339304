from tests.launch.conftest import probe  # noqa: F401
