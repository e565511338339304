# The usual choice: jobs side by side on this machine, each in a fresh process.
_target_: hydra_plugins.framework_launcher.ForkLauncher
