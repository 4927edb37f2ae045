"""The default model on a real photo that comes with matplotlib, for the demo."""

from pathlib import Path

import matplotlib

from sgg.inference.listing import LISTED, listing
from sgg.inference.loading import load
from sgg.visualize.drawing import draw
from sgg.visualize.gallery import picture_name

CREDIT = "Photo: Grace Hopper, by the U.S. Navy, 1984 (public domain), from matplotlib's samples."


def draw_sample_photo(folder: Path) -> Path:
    """Print the photo's triplets and its credit, and return the picture drawn in `folder`."""
    graph = load().predict(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))
    print(listing(graph, LISTED), CREDIT, sep="\n")
    picture = folder / picture_name(graph.id, "png")
    draw(graph, picture)
    return picture
