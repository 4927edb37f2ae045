"""The re-identification task."""
