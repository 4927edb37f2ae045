"""Checkpoint files: finding, reading and loading them, and fine-tuning from them."""
