# When the model or its optimizer does not fit one device: each rank holds a part.
_target_: framework.parallel.FSDP
