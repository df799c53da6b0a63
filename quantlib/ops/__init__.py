"""Fused operations, each with a reference in plain PyTorch and Triton kernels."""
