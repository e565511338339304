import os

# Before torch loads. Tests fork, which is safe only while no pool of threads has been started.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import pytest
import torch
import torch._dynamo  # so that no forked process has to import it again

from framework import Runner  # noqa: F401
from tests.toy import write_toy


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(in_own_directory):
    return write_toy()
