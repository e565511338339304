# For a deep model over slow links: ranks hold consecutive stages.
_target_: framework.parallel.Pipeline
