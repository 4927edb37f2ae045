"""Training and testing detectors and relation models."""
