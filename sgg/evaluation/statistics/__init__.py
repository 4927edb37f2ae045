"""Confidence intervals, over test images and over training seeds."""
