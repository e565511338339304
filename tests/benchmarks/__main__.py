"""Run the framework beside its peers, interleaved, and print medians and ratios."""

import argparse
import os
from importlib import import_module
from pathlib import Path

BENCHMARKS = {
    "steps": "mlp gpt ranks statistics datasets shapes fsdp trackers large",
    "shortcuts": "shortcuts",
    "commands": "start sweep long_sweep",
    "storage": "save resume weights",
    "inference": "evaluate predict",
    "shakespeare": "to_loss spike_guard",
    "finetune": "finetune",
    "balance": "balance",
    "memory": "memory flat",
}


def main():
    homes = {name: module for module, names in BENCHMARKS.items() for name in names.split()}
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(homes)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="the most turns that a contender gets")
    parser.add_argument("--corpus", type=Path, help="Tiny Shakespeare; by default it is downloaded")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense bf16 rate, for FLOP utilisation")
    parser.add_argument("--only", default="", help="a regular expression for the contenders beside the first")
    arguments = vars(parser.parse_args())
    names = arguments.pop("names") or list(homes)
    if unknown := set(names) - set(homes):
        parser.error(f"there is no benchmark {', '.join(unknown)}")

    os.environ |= {"WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    import torch

    torch.set_num_threads(1)  # contenders are forked from this process, so it must start no threads
    versions = [f"{name} {import_module(name).__version__}" for name in ("torch", "accelerate", "lightning")]
    from framework.rundir.environment import installation
    from tests.benchmarks.harness import Options

    cpu = installation()["cpu"]
    print(f"{cpu['name']}, {cpu['cores']} cores, device {arguments['device']}; {', '.join(versions)}")
    for name in names:
        getattr(import_module(f"tests.benchmarks.{homes[name]}"), name)(Options(**arguments))


main()
