"""Scoring tracks, and the events between them, against the frames of annotated videos."""
