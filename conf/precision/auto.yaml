# The usual choice: bf16 on a GPU that has it, else fp16 with loss scaling, and fp32 on a CPU.
_target_: framework.optim.AutoPrecision
