"""Resumable writers of predicted graphs and features."""
