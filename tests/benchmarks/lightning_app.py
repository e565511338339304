"""The MLP in Lightning under Hydra, for sweeping."""

import os
from dataclasses import replace
from pathlib import Path

import hydra


@hydra.main(version_base="1.3")
def main(config):
    from hydra.core.hydra_config import HydraConfig

    from tests.benchmarks import steps, trainers

    os.chdir(HydraConfig.get().runtime.output_dir)
    sample = trainers.lightning(replace(steps.MLP, steps=500, seed=config.seed, device=config.device), config.tuned)
    Path("loss").write_text(str(sample.loss))


if __name__ == "__main__":
    main()
