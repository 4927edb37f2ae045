"""Builders that turn a config into models, transforms and data sets."""
