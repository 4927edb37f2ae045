"""A metric plug-in."""

from dataclasses import dataclass

from sgg.plugins import METRICS, Metric


@METRICS.register("release_metric")
class ReleaseMetric(Metric):
    @dataclass(frozen=True)
    class Options:
        within: int = 5

    found = true = 0

    def update(self, matches):
        self.found += int((matches.places < self.options.within).sum())
        self.true += len(matches.places)

    def merge(self, other):
        self.found += other.found
        self.true += other.true

    def compute(self):
        return {"early": self.found / self.true} if self.true else {}
