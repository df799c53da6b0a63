"""Several ranks: FSDP2, tensor parallelism and expert parallelism, on PyTorch's own collectives.

The layers import `fsdp`, `gathered` and `styled`, which work on a PyTorch that was built without `torch.distributed`.
"""
