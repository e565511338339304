# @package _global_
# To find where a NaN comes from: fail at the first one in a backward pass, and show its forward line. Slow.
compile: false
callbacks:
  anomaly: {_target_: framework.callbacks.DetectAnomaly}
  gradient_report: {_target_: framework.callbacks.GradientReport}
