"""The metrics. Importing this package registers them, in the order in which they are reported."""

from sgg.evaluation.metrics import recall, open_images, detection, counts, misses  # noqa: F401, I001
from sgg.evaluation.metrics.base import METRICS, Metric

__all__ = ["METRICS", "Metric"]
