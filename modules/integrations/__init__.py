"""Layers of optional packages. Each module imports its package, so import it only once that is in use."""
