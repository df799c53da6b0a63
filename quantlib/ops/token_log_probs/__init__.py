"""Each token's log-probability, entropy and argmax from the head, a chunk of classes at a time."""
