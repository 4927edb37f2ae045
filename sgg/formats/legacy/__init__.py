"""Readers of the original's prediction files."""
