"""Layers that follow the active recipe, and the conversion of models to them."""
