"""Re-identification: the embedder, and the losses that train it."""
