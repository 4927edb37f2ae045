"""Captions as queries: their graphs for the model, and their scores from `sgg search`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sgg.query.index import open_index
from sgg.query.parser import Query, QueryObject, QueryRelation, parse
from sgg.query.ranking import scores
from sgg.structures.graph import SceneGraph
from sgg.tasks.retrieval.captions import Caption
from sgg.tasks.retrieval.model import LabelGraph


def caption_graph(caption: Caption) -> LabelGraph:
    """Return a caption's objects and relations. The model reads no attributes."""
    if isinstance(caption, LabelGraph):
        return caption
    query = parse(caption, strict=False)
    relations = [(each.subject, each.object, each.predicate) for each in query.relations]
    return LabelGraph([each.label for each in query.objects], relations)


def search_scores(
    captions: Sequence[Sequence[Caption]], gallery: Sequence[SceneGraph]
) -> NDArray[np.float64]:
    """Return (images, gallery) the sum of each graph's scores for an image's captions."""
    index = open_index(gallery)
    sums = np.zeros((len(captions), len(gallery)))
    for row, own in enumerate(tqdm(captions, "Searching", leave=False, unit="image", disable=None)):
        for caption in own:
            if isinstance(caption, str):
                query = parse(caption, index.tagger, strict=False)
            else:
                relations = [QueryRelation(s, name, o) for s, o, name in caption.relations]
                query = Query([QueryObject(name) for name in caption.entities], relations)
            sums[row] += scores(index, query)
    return sums
