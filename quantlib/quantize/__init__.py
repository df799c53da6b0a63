"""From wide floats to blockwise FP8."""
