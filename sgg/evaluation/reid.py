"""The metrics of re-identification: CMC and mAP."""

import numpy as np
from numpy.typing import NDArray

RANKS = (1, 5, 10)
_PAIRS_PER_CHUNK = 1 << 22


def count_matches(
    identities: NDArray[np.int64],
    cameras: NDArray[np.float64],
    is_query: NDArray[np.bool_],
    in_gallery: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """Return how many matches each crop has as a query. The arguments are `reid_metrics`'s."""
    counts = np.zeros(len(identities), np.int64)
    order = np.lexsort((cameras, identities))
    for rows in np.split(order, np.flatnonzero(np.diff(identities[order])) + 1):
        seen, own = cameras[rows[in_gallery[rows]]], cameras[rows]
        near = np.searchsorted(seen, own + 1) - np.searchsorted(seen, own - 1, side="right")
        counts[rows] = len(seen) - near
    return counts * (is_query & (identities >= 0))


def reid_metrics(
    embeddings: NDArray[np.float32],
    identities: NDArray[np.int64],
    cameras: NDArray[np.float64],
    is_query: NDArray[np.bool_],
    in_gallery: NDArray[np.bool_],
) -> dict[str, float]:
    """Return CMC@1, CMC@5, CMC@10 and mAP, over the queries that have a match.

    A query ranks the gallery by cosine, without the crops that share both its identity and its
    camera. At least one query must have a match.

    Args:
        embeddings: (N, D) unit vectors.
        identities: (N,) from 0; -1 matches nobody.
        cameras: (N,) two crops have the same camera if these differ by less than 1.
        is_query, in_gallery: (N,) a crop may be both.
    """
    queries = np.flatnonzero(count_matches(identities, cameras, is_query, in_gallery))
    gallery, theirs, seen = embeddings[in_gallery], identities[in_gallery], cameras[in_gallery]
    first_ranks, precisions = [], []
    step = max(_PAIRS_PER_CHUNK // len(gallery), 1)
    for chunk in np.split(queries, range(step, len(queries), step)):
        for query, cosines in zip(chunk, embeddings[chunk] @ gallery.T, strict=True):
            is_same, own = theirs == identities[query], cameras[query]
            matches = np.sort(-cosines[is_same & ((seen <= own - 1) | (seen >= own + 1))])
            found = np.arange(1, len(matches) + 1)
            # A tie counts against the match, so the order of the files earns a model nothing.
            ranks = found + np.searchsorted(np.sort(-cosines[~is_same]), matches, side="right")
            first_ranks.append(ranks[0])
            precisions.append((found / ranks).mean())
    cmc = {f"CMC@{k}": float(np.mean(np.array(first_ranks) <= k)) for k in RANKS}
    return cmc | {"mAP": float(np.mean(precisions))}
