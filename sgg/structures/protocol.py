"""The three evaluation protocols."""

from enum import StrEnum


class Protocol(StrEnum):
    """What a relation model is given: boxes and labels, boxes alone, or only the image."""

    PREDCLS = "predcls"
    SGCLS = "sgcls"
    SGDET = "sgdet"

    @property
    def gives_boxes(self) -> bool:
        """Whether the model is given the ground-truth boxes."""
        return self is not Protocol.SGDET

    @property
    def gives_labels(self) -> bool:
        """Whether the model is given the ground-truth labels."""
        return self is Protocol.PREDCLS
