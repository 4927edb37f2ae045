"""`sgg data`: check a data set, summarise it, or convert it."""

import argparse
import json
import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from sgg.cli.options import (
    add_reading_arguments,
    named_vocabulary,
    open_data,
    open_input,
    output_path,
    positive,
    read_renames,
    warn_of_unused_options,
)
from sgg.data.checks import full_check, warn_of_spellings
from sgg.data.tools import conversion
from sgg.data.tools.conversion import Edits, edit
from sgg.data.tools.splitting import divide, groups_by_id, groups_by_key
from sgg.data.tools.summary import summarise
from sgg.formats.api import GraphSource, format_of_suffix, known_suffixes, writer
from sgg.formats.base import SPLITS
from sgg.formats.joins import id_in_split
from sgg.formats.table import GraphTable
from sgg.formats.writing import OneFileFormat
from sgg.io.text import suffix_of
from sgg.structures.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

WHOLE = "all"  # the name of a data set that is not split
_LISTED_CLASSES = 10
_BAR_WIDTH = 30


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    for split in SPLITS[1:]:
        parser.add_argument(
            f"--{split}", metavar="DATA", help=f"the {split} split, if it is a separate file"
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    _add_report_arguments(parser)
    parser.add_argument(
        "--no-photos", action="store_true", help="check only the annotations, and open no image"
    )


def _add_stats_arguments(parser: argparse.ArgumentParser) -> None:
    _add_report_arguments(parser)
    parser.add_argument(
        "--plot", type=output_path, metavar="FILE", help="plot the class counts: PNG, SVG or PDF"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed that picks the held-out images"
    )


def _open_splits(args: argparse.Namespace) -> dict[str, GraphSource]:
    source = open_data(args, args.data, args.split, keep_all=True)
    apart = {
        split: open_data(args, data, split, keep_all=True)
        for split in SPLITS[1:]
        if (data := getattr(args, split))
    }
    warn_of_unused_options(args, source, *apart.values())
    if source.splits and not source.options.split:
        held = {split: source.part(split) for split in source.splits} | apart
        return {split: held[split] for split in SPLITS if split in held}
    return {"train": source, **apart} if apart else {source.options.split or WHOLE: source}


def _notes(sources: Mapping[str, GraphSource]) -> dict[str, dict[str, int]]:
    return {split: dict(source.counts) for split, source in sources.items() if source.counts}


def check(args: argparse.Namespace) -> int:
    """Run `sgg data check`. The exit status is 1 if there are faults."""
    sources = _open_splits(args)
    vocabulary = next(iter(sources.values())).options.vocabulary
    found = full_check(sources, photos=not args.no_photos, vocabulary=vocabulary)
    if not (found.images or found.faults):
        raise DataError(f"{args.data}: holds no images. Check the path and the split.")
    if args.json:
        print(json.dumps(asdict(found) | {"notes": _notes(sources)}, indent=1))
    else:
        for level, listed in (("warning", found.warnings), ("fault", found.faults)):
            for fault in listed:
                print(f"{level}: {fault}")
        kinds = Counter(fault.kind for fault in found.faults).most_common()
        tally = ", ".join(f"{kind} {count:,}" for kind, count in kinds)
        faults = f"{len(found.faults):,} ({tally})" if kinds else "none"
        print(f"Images: {found.images:,}. Faults: {faults}. Warnings: {len(found.warnings):,}.")
    return 1 if found.faults else 0


def stats(args: argparse.Namespace) -> int:
    """Run `sgg data stats`."""
    sources = _open_splits(args)
    tables = {split: source.table() for split, source in sources.items()}
    for split, table in tables.items():
        warn_of_spellings(table, sources[split].name)
    summary = summarise(_non_empty(tables, args.data), args.seed)
    tails = {"predicates": summary["predicate_counts"], "labels": summary["label_counts"]}
    if args.plot:
        from sgg.visualize.plots import plot_long_tails  # matplotlib takes a second to load

        plot_long_tails(args.plot, tails)
    if args.json:
        print(json.dumps(summary | {"notes": _notes(sources)}, indent=1))
    else:
        rows = [{"split": split, **counts} for split, counts in summary["splits"].items()]
        headers = {key: key.replace("_", " ") for key in rows[0]}
        parts = [tabulate(rows, headers, intfmt=","), *map(_bars, tails, tails.values())]
        print(*parts, _difficulty(summary), sep="\n\n")
    return 0


def _non_empty(tables: Mapping[str, GraphTable], data: str) -> dict[str, GraphTable]:
    """Return the splits that have images, or raise a `DataError` if none does."""
    if not any(tables.values()):
        raise DataError(f"{data}: holds no images. Check the path and the split.")
    return {split: table for split, table in tables.items() if table}


def _bars(kind: str, counts: Mapping[str, int]) -> str:
    if not counts:
        return f"No {kind}."
    total, largest = sum(counts.values()), max(counts.values())
    rows = [
        (name, f"{count:,}", f"{count / total:.1%}", "#" * round(_BAR_WIDTH * count / largest))
        for name, count in list(counts.items())[:_LISTED_CLASSES]
    ]
    aligned = ("left", "right", "right", "left")
    rare = sum(count < 10 for count in counts.values())
    title = f"{len(counts):,} {kind}, {rare:,} of them used fewer than 10 times. The commonest:"
    return f"{title}\n{tabulate(rows, tablefmt='plain', disable_numparse=True, colalign=aligned)}"


def _difficulty(summary: Mapping[str, Any]) -> str:
    if "tested_on" not in summary:
        return "There are too few relations for a zero-shot share or a frequency baseline."
    recalls = "  ".join(
        f"{key} {value:.1%}" for key, value in summary["frequency_baseline"].items()
    )
    return (
        f"On {summary['tested_on']}:\n"
        f"  zero-shot share: {summary['zero_shot_share']:.1%} of relations have an unseen triplet\n"
        f"  a frequency table alone, in PredCls: {recalls}"
    )


def _add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="a file; a folder for VG150 and for splits")
    parser.add_argument(
        "--to",
        metavar="FORMAT",
        help="graphs, coco, csv, graphml, mot, vg150 or label-studio (default: by OUT's suffix)",
    )
    add = parser.add_argument_group("classes").add_argument
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a class, or merge it into another; or a JSON file of {old: new}. Repeatable",
    )
    add("--lowercase", action="store_true", help="put labels and predicates in lower case")
    add("--keep", metavar="VOCABULARY", help="keep the classes of a vocabulary file, or of vg150")
    add("--top-objects", type=positive, metavar="N", help="keep the N commonest labels")
    add("--top-predicates", type=positive, metavar="N", help="keep the N commonest predicates")
    splitting = parser.add_argument_group("splitting")
    for split in SPLITS[1:]:
        splitting.add_argument(
            f"--{split}-fraction",
            type=float,
            default=0,
            metavar="F",
            help=f"the share of the images for {split}, from 0 to 1",
        )
    splitting.add_argument("--seed", type=int, default=0, help="the seed of the split (default: 0)")
    add = splitting.add_mutually_exclusive_group().add_argument
    add(
        "--group-by",
        metavar="REGEX",
        help="keep images in one split if this matches the same text in their ids",
    )
    add(
        "--group-key",
        metavar="KEY",
        help="keep images in one split if they have the same value of this key",
    )


def convert(args: argparse.Namespace) -> int:
    """Run `sgg data convert`."""
    fractions = {"test": args.test_fraction, "val": args.val_fraction}
    dividing, out = any(fractions.values()), output_path(args.out)
    to_folder = dividing or os.path.isdir(out) or args.out.endswith(("/", os.sep))  # noqa: PTH112
    to = args.to or ("graphs" if to_folder else _format_of(out))
    chosen = writer(to)  # a wrong name is refused before a long read
    if to_folder and to in ("label-studio", "graphml", "mot"):
        raise ConfigError(f"Graphs in the format {to} go in one file. Name one, without splitting.")
    if not dividing and (args.group_by or args.group_key):
        raise ConfigError("Groups matter only in a split. Add --val-fraction or --test-fraction.")
    edits = Edits(
        renames=read_renames(args),
        lowercase=args.lowercase,
        keep=named_vocabulary(args.keep, args.encoding),
        top_objects=args.top_objects,
        top_predicates=args.top_predicates,
    )
    source = open_input(args, keep_all=True)
    whole = source.table(sized=chosen.needs_sizes)
    if source.options.vocabulary and not whole.is_declared:
        whole = GraphTable.of_graphs(whole, source.options.vocabulary)
    whole = edit(whole, edits)
    warn_of_spellings(whole, source.name)
    by_split = to_folder and isinstance(chosen, OneFileFormat)
    if dividing:
        tables = _divided(whole, fractions, args)
    elif by_split or to == "vg150":
        tables = _own_splits(whole, source, own_ids=by_split)
    else:
        tables = {WHOLE: whole}
    if source.splits[1:] and not source.options.split and (dividing or WHOLE in tables):
        logger.info("Its splits (%s) were joined. --split picks one.", ", ".join(source.splits))
    tables = _non_empty(tables, args.data)
    if to_folder and isinstance(chosen, OneFileFormat):
        written = conversion.save_by_split(tables, out, chosen)
    else:
        written = conversion.save(tables, out, chosen)
    for split, table in tables.items():
        objects, relations = (table.counts(column).sum() for column in ("boxes", "pairs"))
        print(f"{split}: {len(table):,} images, {objects:,} objects, {relations:,} relations")
    print("Wrote", ", ".join(map(str, written)))
    return 0


def _format_of(out: Path) -> str:
    """Return the format that the name of an output file asks for."""
    if name := format_of_suffix(out):
        return name
    others = ", ".join(suffix for suffix, name in known_suffixes().items() if name != "graphs")
    if suffix_of(out) != ".json":
        raise ConfigError(
            f"{out}: no format is known by this suffix. End the name in .jsonl or one of "
            f"{others}, or name the format with --to, such as graphs, vg150 or label-studio."
        )
    logger.warning("%s: will hold JSON Lines. For one JSON document, give --to coco.", out)
    return "graphs"


def _divided(
    table: GraphTable, fractions: Mapping[str, float], args: argparse.Namespace
) -> dict[str, GraphTable]:
    groups = None
    if args.group_by:
        groups = groups_by_id(table, args.group_by)
    elif args.group_key:
        groups = groups_by_key(table, args.group_key)
    parts = divide(table, list(fractions.values()), args.seed, groups)
    named = dict(zip(("train", *fractions), parts, strict=True))
    for split, fraction in {"train": 1 - sum(fractions.values()), **fractions}.items():
        if fraction > 1e-9 and not named[split]:
            raise DataError(
                f"{args.data}: none of its {len(table):,} images would be in {split}. "
                "Change the fractions, or use smaller groups."
            )
    return {split: named[split] for split in SPLITS}


def _own_splits(table: GraphTable, source: GraphSource, *, own_ids: bool) -> dict[str, GraphTable]:
    """Return the table, which may have been edited, divided into its source's splits.

    Joining the splits renamed the ids that several of them have. `own_ids` undoes that.
    """
    if source.options.split or not source.splits:
        return {source.options.split or "train": table}
    unclaimed = {image_id: position for position, image_id in enumerate(table.ids)}
    parts = {}
    for split in source.splits:
        ids = source.part(split).table().ids
        rows = [unclaimed.pop(i if i in unclaimed else id_in_split(split, i)) for i in ids]
        part = parts[split] = table.select(rows)
        if own_ids and part.ids != ids:
            graphs = (replace(graph, id=i) for graph, i in zip(part, ids, strict=True))
            parts[split] = GraphTable.of_graphs(graphs, table.vocabulary)
            parts[split].is_declared = table.is_declared
    return parts


_SUBCOMMANDS = (
    (check, "list every fault, with its file and record", _add_check_arguments),
    (stats, "count the classes, and score a frequency baseline", _add_stats_arguments),
    (
        convert,
        "write the data in another format; rename or drop classes; split it",
        _add_convert_arguments,
    ),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subcommands = parser.add_subparsers(metavar="SUBCOMMAND", required=True)
    for subcommand, summary, add_options in _SUBCOMMANDS:
        command = subcommands.add_parser(
            subcommand.__name__, help=summary, description=f"{summary.capitalize()}."
        )
        command.add_argument(
            "data", metavar="DATA", help="a path in any known format, or a catalog name"
        )
        add_options(command)
        add_reading_arguments(command)
        command.set_defaults(subcommand=subcommand)


def run(args: argparse.Namespace) -> int:
    return args.subcommand(args)
