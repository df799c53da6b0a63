"""The norms of attention heads, and the rotary embedding."""
