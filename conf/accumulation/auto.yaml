# When you do not know what fits: the microbatch is halved whenever memory runs out.
_target_: framework.data.AutoAccumulation
