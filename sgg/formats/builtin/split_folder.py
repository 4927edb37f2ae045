"""A folder with a file for each split, such as train.jsonl and test.jsonl."""

from dataclasses import replace
from functools import reduce

from sgg.formats.autodetect import detect, split_files
from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.joins import joined_splits
from sgg.formats.table import GraphTable
from sgg.structures.vocabulary import Vocabulary


@FORMATS.register("folder")
class SplitFolder(Format):
    def recognises(self, source: Source) -> bool:
        return source.path.is_dir() and bool(split_files(source.path))

    def splits(self, source: Source) -> tuple[str, ...]:
        return tuple(split_files(source.path))

    def read(self, source: Source) -> Contents:
        parts, options = {}, replace(source.options, default_label=None)  # for one file only
        for split, path in split_files(source.path).items():
            if source.options.split in (None, split):
                source.watch(path)
                part = replace(source, path=path, options=options)  # shares faults and counts
                parts[split] = FORMATS[detect(part)]().read(part)
        graphs = {split: part.graphs for split, part in parts.items()}
        if not (declared := [part.vocabulary for part in parts.values() if part.vocabulary]):
            return Contents(joined_splits(graphs, source))
        for split in (split for split, part in parts.items() if not part.vocabulary):
            graphs[split] = table = GraphTable.of_graphs(graphs[split])
            declared.append(table.vocabulary)
        return Contents(joined_splits(graphs, source), reduce(Vocabulary.union, declared))
