"""A format plug-in: under a first line of `#release`, a JSON list for each image."""

import json

import numpy as np

from sgg import SceneGraph
from sgg.plugins import FORMATS, Contents, WritableFormat


@FORMATS.register("release_format")
class ReleaseFormat(WritableFormat):
    priority = 1

    def recognises(self, source):
        return source.head.startswith("#release")

    def read(self, source):
        lines = source.path.read_text("utf-8").splitlines()[1:]
        return Contents(self._graph(source.path, *json.loads(line)) for line in lines)

    def _graph(self, path, image_id, width, height, boxes, labels, pairs, predicates):
        return SceneGraph(
            id=image_id,
            image=path.absolute().parent / "photos" / image_id,
            width=width,
            height=height,
            boxes=np.array(boxes, np.float32),
            labels=np.array(labels, object),
            pairs=np.array(pairs, np.int64),
            predicates=np.array(predicates, object),
        )

    def write(self, path, splits, vocabulary):
        lines = ["#release"]
        for graphs in splits.values():
            for graph in graphs:
                columns = [graph.boxes, graph.labels, graph.pairs, graph.predicates]
                row = [graph.id, graph.width, graph.height, *(each.tolist() for each in columns)]
                lines.append(json.dumps(row))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n", "utf-8")
