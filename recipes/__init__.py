"""Recipes, and which one is active."""
