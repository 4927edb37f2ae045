"""From images to graphs: the predictor, outside detectors, and long runs."""
