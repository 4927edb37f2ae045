"""Converting, editing, splitting, summarising and downloading data sets."""
