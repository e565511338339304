"""Train, evaluate or sweep: `python -m framework.run --help`."""

import gc
import os
import sys

from framework.distributed.signals import interruption


def main() -> int:
    # torch reads these as it loads. The first quiets its C++ notices; the second lets a parent count GPUs
    # without starting CUDA, after which it could not fork.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    interruption.listen_until_exit()

    from framework.launch.forking import without_collection

    with without_collection():
        from framework.cli.command import command
        from framework.launch.failures import Failure

    try:
        outcome = command()
    except (Exception, KeyboardInterrupt) as error:
        outcome = Failure.of(error)
    if isinstance(outcome, int):
        gc.collect()
        gc.freeze()  # Python would otherwise search all of torch for garbage on its way out
        return outcome
    rank = os.environ.get("RANK")
    if rank is None:
        outcome.show()
        return outcome.exit_status
    if not outcome.secondary and (outcome.status != "refused" or os.environ.get("LOCAL_RANK", "0") == "0"):
        outcome.reason = f"On rank {rank}: {outcome.reason}"
        outcome.show()
    sys.stdout.flush()
    os._exit(outcome.exit_status)  # a normal exit would wait for threads that are waiting for other ranks


if __name__ == "__main__":
    sys.exit(main())
