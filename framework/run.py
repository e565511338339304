"""Train, evaluate or sweep: `python -m framework.run --help`."""

import gc
import os
import sys

from framework.distributed.memory import allow_allocator_tuning
from framework.distributed.signals import interruption


def main() -> int:
    """Run the command line, and return its exit status."""
    # torch reads these as it loads. The first quiets its C++ notices; the second lets a parent count GPUs
    # without starting CUDA, after which it could not fork.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    allow_allocator_tuning()
    interruption.listen_until_exit()  # This comes before the slow imports, so that an early signal is not fatal.

    from framework.launch.processes import exit_at_once, without_collection

    with without_collection():
        from framework.cli.command import run_command
        from framework.launch.failure import Failure

    try:
        outcome = run_command()
    except (Exception, KeyboardInterrupt) as error:
        outcome = Failure.of(error)
    if isinstance(outcome, int):
        gc.collect()
        gc.freeze()  # Python would otherwise search all of torch for garbage on its way out.
        return outcome
    if rank := os.environ.get("RANK"):  # torchrun or a cluster started this process.
        # All ranks refuse the same settings, so only one on each machine says so.
        if not outcome.secondary and (outcome.status != "refused" or os.environ.get("LOCAL_RANK", "0") == "0"):
            outcome.reason = f"On rank {rank}: {outcome.reason}"
            outcome.show()
        exit_at_once(outcome.exit_status)
    outcome.show()
    return outcome.exit_status


if __name__ == "__main__":
    sys.exit(main())
