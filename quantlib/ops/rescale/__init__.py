"""Applies an upstream gradient to a gradient that the forward pass has already computed."""
