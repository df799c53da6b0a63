"""The Triton kernels of `token_log_probs`."""
