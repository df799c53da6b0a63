"""`a @ b.T` on quantized operands."""
