"""Layers of optional packages. Import a module that imports its package only once that package is in use."""
