"""GraphML, for Gephi, Cytoscape, yEd and networkx. It is written, and not read."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO

from sgg.formats.base import FORMATS, Contents, Source
from sgg.formats.image_files import name_from
from sgg.formats.writing import OneFileFormat
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph
from sgg.structures.network import flatten, flatten_object
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@FORMATS.register("graphml")
class GraphMl(OneFileFormat):
    suffixes = (".graphml",)
    lists_classes = True

    def recognises(self, source: Source) -> bool:
        return source.head.startswith("<") and "<graphml" in source.head

    def read(self, source: Source) -> Contents:
        raise DataError(
            f"{source.path}: is GraphML, which is written for other tools and not read. "
            "Name the file that it was converted from."
        )

    def dump(
        self,
        stream: IO[bytes],
        graphs: Iterable[SceneGraph],
        path: Path,
        declared: Vocabulary | None,
    ) -> None:
        import networkx

        # Most tools read only a file's first graph, so each image is a part of one.
        network, bare, edges = networkx.MultiDiGraph(), 0, 0
        network.graph.update(flatten({"vocabulary": asdict(declared)} if declared else {}))
        for graph in graphs:
            record, first = graph.to_dict(), len(network)
            objects, relations = record.pop("objects"), record.pop("relations")
            photo = {"image": name_from(path.parent, graph.image)} if graph.image else {}
            shared = {k if k == "image" else f"image_{k}": v for k, v in (record | photo).items()}
            for row, (name, keys) in enumerate(zip(graph.object_names(), objects, strict=True)):
                # Gephi keeps the name "id" for itself.
                keys = {"object_id" if key == "id" else key: value for key, value in keys.items()}
                node = flatten_object({"name": name, **keys, **shared})
                network.add_nodes_from([(f"n{first + row}", node)])
            for row, keys in enumerate(relations, start=edges):
                ends = (f"n{first + keys.pop(end)}" for end in ("subject", "object"))
                edge = flatten({"label": keys["predicate"], **keys})
                network.add_edges_from([(*ends, f"e{row}", edge)])
            bare, edges = bare + (not objects), edges + len(relations)
        # The other writer, which uses lxml, makes a file's bytes depend on what is installed.
        networkx.write_graphml_xml(network, stream, infer_numeric_types=True)
        if bare:
            logger.warning(
                "%s: images left out for having no object, and so no node: %d", path, bare
            )
