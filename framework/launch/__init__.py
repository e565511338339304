"""Starting, watching and stopping processes: on this machine, through Slurm, or through a Hydra plugin."""
