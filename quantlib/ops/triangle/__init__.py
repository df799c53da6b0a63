"""The triangle multiplicative update."""
