"""A detector plug-in whose boxes and scores are exact on every machine."""

import numpy as np

from sgg.plugins import DETECTORS, Detector

OBJECTS = {"man": ((200, 40, 40), 0.9), "horse": ((40, 160, 40), 0.8), "hat": ((40, 40, 200), 0.7)}


@DETECTORS.register("ColourDetector")
class ColourDetector(Detector):
    needs_photos = True

    def find(self, photo):
        boxes, labels, scores = [], [], []
        for label, (colour, score) in OBJECTS.items():
            rows, columns = (np.asarray(photo) == colour).all(2).nonzero()
            if len(rows):
                boxes.append([columns.min(), rows.min(), columns.max(), rows.max()])
                labels.append(label)
                scores.append(score)
        return np.array(boxes, float), labels, scores
