# The base of every run. Group options come next, then the experiment, then the command line.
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

model: ???
task: ???       # task(model, batch) -> Loss
predict: null   # predict(model, batch); by default the model's outputs
step: null      # step(update), for methods with several updates on one batch
freeze: null    # patterns of parameters that do not train
stages: {}

mode: train     # or evaluate, or predict
source: null    # weights to start from: a run, a checkpoint, safetensors, or a model on the hub
resume: null    # a run, a checkpoint or a sweep to continue from its stored config
dry_run: false

seed: 0
trial: 0        # which draw the samplers make
duration: 1epoch
time_limit: null
ranks: 1
threads: null
device: auto
compile: false
max_non_finite: 20
bounds: {}      # of live hyperparameters

objective: {metric: val/loss, direction: null}
log: {every: 50}
evaluate: {every: 10%, batches: null}
checkpoint: {every: 10min, keep: 2, use: best, trainable_only: false}
load: {keys: {}, missing: null}
export: {shard_gb: 5, hook: null}
sweep: {jobs: null, retries: 0, fail_fast: false, paired: [], seed: 0, code: frozen}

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
