"""Lays out the small matrices of LoRA adapters for their GEMMs."""
