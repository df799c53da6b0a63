"""RMSNorm that writes FP8, and its backward."""
