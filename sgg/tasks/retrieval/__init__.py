"""Sentence-to-graph retrieval: finding an image's graph from its captions."""
