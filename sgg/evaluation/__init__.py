"""Scoring predictions against the ground truth, with NumPy alone."""
