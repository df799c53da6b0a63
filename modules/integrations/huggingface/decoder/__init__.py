"""transformers' decoder layers as fused blocks."""
