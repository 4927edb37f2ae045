"""Scores as tables and text."""
