"""Searching graphs with an English sentence: the parser, the matcher and the index."""
