# The default option of each group. The other keys and their defaults are declared in framework/engine/settings.py
# and framework/config/schema.py. Group options come over those, then the experiment, then the command line.
defaults:
  - _self_
  - optimizer: adamw
  - optimizer/groups: []
  - scheduler: constant
  - precision: auto
  - accumulation: fixed
  - clipping: norm
  - gc: manual
  - data: dataset
  - parallel: ddp
  - tracker: tensorboard
  - callbacks: []
  - experiment: digits
  - debug: null
  - override hydra/launcher: fork
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: outputs/${hydra.runtime.choices.experiment}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${hydra.runtime.choices.experiment}/${now:%Y-%m-%d_%H-%M-%S}
  output_subdir: null
  help:
    app_name: python -m framework.run
    header: |
      Train, evaluate or sweep an experiment.

        python -m framework.run optimizer=adamw scheduler=cosine_warmup
        python -m framework.run experiment=NAME key=value ...
        python -m framework.run -m optimizer.lr=1e-3,3e-3 seed=0,1,2
        python -m framework.run resume=DIR
        python -m framework.run mode=evaluate source=DIR
    footer: Use --hydra-help for Hydra's own flags.
