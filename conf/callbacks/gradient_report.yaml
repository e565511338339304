# When updates are skipped or a layer does not learn: names the parameters with non-finite or no gradients.
gradient_report: {_target_: framework.callbacks.GradientReport, every: 1}
