# To run a sweep on a Slurm cluster. A job that is pre-empted or out of time saves, requeues and continues.
defaults:
  - submitit_slurm

name: ${hydra.runtime.choices.experiment}
timeout_min: 60       # of one allocation
signal_delay_s: 120   # for finishing a step and saving
max_num_timeout: 100  # how often a job may run out of time
stderr_to_stdout: true
