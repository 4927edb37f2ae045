"""A folder with a file for each split, such as train.jsonl and test.jsonl."""

from dataclasses import replace
from functools import reduce
from itertools import chain

from sgg.formats.autodetect import detect, split_files
from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.structures.vocabulary import Vocabulary


@FORMATS.register("folder")
class SplitFolder(Format):
    def recognises(self, source: Source) -> bool:
        return source.path.is_dir()

    def splits(self, source: Source) -> tuple[str, ...]:
        return tuple(split_files(source.path))

    def read(self, source: Source) -> Contents:
        parts, options = [], replace(source.options, default_label=None)  # for one file only
        for split, path in split_files(source.path).items():
            if source.options.split in (None, split):
                source.watch(path)
                part = replace(source, path=path, options=options)  # shares faults and counts
                parts.append(FORMATS[detect(part)]().read(part))
        graphs = chain.from_iterable(part.graphs for part in parts)
        declared = [part.vocabulary for part in parts if part.vocabulary]
        whole = reduce(Vocabulary.union, declared) if len(declared) == len(parts) else None
        return Contents(graphs, whole)
