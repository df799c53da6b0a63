"""Cross-entropy on given logits, and the formulas that the fused head shares."""
