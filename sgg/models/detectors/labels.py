"""From a detector's or a user's class names to the model's."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sgg.structures.errors import list_some, suggest
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelMap:
    """Renames labels, and reports those that a model lacks."""

    renames: Mapping[str, str]
    cure: str  # how the user renames one
    _reported: set[str] = field(default_factory=set, init=False)

    def __call__(self, labels: Iterable[str]) -> list[str]:
        return [self.renames.get(label, label) for label in labels]

    def ids(self, labels: Iterable[str], vocabulary: Vocabulary) -> list[int]:
        """Return each label's class id, or 0 for one that the vocabulary lacks."""
        return [vocabulary.object_ids.get(label, 0) for label in self(labels)]

    def report_unknown(self, labels: Iterable[str], vocabulary: Vocabulary, source: str) -> None:
        """Warn, once for each, of the classes whose detections are left out."""
        unknown = {*self(labels)} - vocabulary.object_ids.keys()
        if new := sorted(unknown - self._reported):
            self._reported.update(new)
            logger.warning(
                "%s: the model lacks %d of its classes, whose detections are left out: %s.%s %s",
                *(source, len(new), list_some(new, 10), suggest(new[0], vocabulary.objects)),
                self.cure,
            )
