"""Contract checks for plug-ins, to call from your own tests.

Each check takes the registered name of a head, debiasing method, detector, metric or format, so
import or load the plug-in first. It runs on the CPU, and raises an `AssertionError` that says
which rule is broken.
"""

from sgg.testing.debias import check_debias
from sgg.testing.detectors import check_detector
from sgg.testing.formats import check_format
from sgg.testing.heads import check_head
from sgg.testing.metrics import check_metric

__all__ = ["check_debias", "check_detector", "check_format", "check_head", "check_metric"]
