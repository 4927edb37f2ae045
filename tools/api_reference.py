"""Write docs/api.md from the signatures and docstrings: python tools/api_reference.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import sgg
import sgg.plugins
import sgg.testing
from sgg.evaluation.evaluator import Scores
from sgg.formats.api import GraphSource
from sgg.inference.predictor import Predictor
from sgg.inference.video import LiveTracker
from sgg.structures.events import Event
from sgg.structures.registry import Registry
from sgg.structures.vocabulary import Vocabulary

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# The public members of each class. Listing one here promises it to users in every later release.
MEMBERS = {
    "SceneGraph": """triplets to_text triplet_scores best_first select_objects select_relations
        to_dict to_networkx""",
    "SggError": "",
    "Predictor": "vocabulary predict predict_many predict_video tracker predicate_scores",
    "LiveTracker": "update",
    "Event": """video subject subject_label predicate object object_label start end first_frame
        last_frame score""",
    "GraphSource": "vocabulary table",
    "Scores": "groups to_dict",
    "Vocabulary": "num_classes num_predicates",
    "Registry": "register",
    "RelationHead": "features pairs_interact encode forward",
    "HeadSetup": "vocabulary protocol feature_dim late_nms_threshold",
    "Feature": "NONE APPEARANCE UNION",
    "Objects": "boxes counts labels logits targets embeddings images given best_labels",
    "Encoding": "object_logits features",
    "Pairs": "rows union targets",
    "PairScores": "logits losses features",
    "FrequencyBias": "__init__ forward",
    "PerClassLinear": "__init__",
    "WordEmbedding": "__init__",
    "Debias": "acts_in_training loss adjust repeats sample_pairs",
    "DebiasSetup": "vocabulary predicate_counts",
    "TrainingImage": "boxes labels truth generator",
    "Detector": """channels strides labels needs_photos has_fixed_classes default_min_score
        feature_maps find detect losses add_labels frozen_modules train""",
    "DetectorSetup": "name vocabulary pixel_format",
    "Metric": "update merge compute",
    "Matches": "places unconstrained_places",
    "Setup": "vocabulary protocol rules ks",
    "Format": "priority recognises read splits",
    "WritableFormat": "suffixes write",
    "Source": "path options counts head fault",
    "Contents": "",
}
_RETURNED = (Predictor, LiveTracker, Event, GraphSource, Scores, Vocabulary)
_WIDTH = 88

_INTRODUCTION = """\
# API reference

<!-- Made by tools/api_reference.py from the docstrings. Change those, not this. -->

This page lists the public API, which stays compatible between releases. Modules and members that \
the manual does not name may change. For examples, see [From Python](python.md) and \
[Extending](extending.md).

Every error under **Raises** that is not built into Python is a subclass of `sgg.SggError`."""


def page() -> str:
    parts = [
        _INTRODUCTION,
        *_module(sgg),
        "## Returned objects",
        "The functions above return these objects. Do not import or construct their classes.",
        *(part for cls in _RETURNED for part in _class(cls.__name__, cls)),
        *_module(sgg.plugins),
        *_class("Registry", Registry),
        *_module(sgg.testing),
    ]
    return "\n\n".join(parts) + "\n"


def _module(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    yield from _docstring(module)
    exported = {name: getattr(module, name) for name in module.__all__}
    prefix = "sgg." if module is sgg else ""
    for name, value in exported.items():
        if inspect.isfunction(value):
            yield f"### `{prefix}{name}`"
            yield _code(_signature(name, value))
            yield from _docstring(value)
    classes = [name for name, value in exported.items() if inspect.isclass(value)]
    for name in sorted(classes, key=list(MEMBERS).index):
        yield from _class(prefix + name, exported[name])
    if constants := [_constant(*each) for each in exported.items() if not callable(each[1])]:
        yield "### Constants"
        yield "\n".join(constants)


def _constant(name: str, value: object) -> str:
    if isinstance(value, Registry):
        return f"- `{name}`: the [registry](#registry) of each {value.kind}, by name."
    return f"- `{name} = {value!r}`"


def _class(title: str, cls: type) -> Iterator[str]:
    """Yield a class's docstring, its public fields as they are declared, and its public methods."""
    yield f"### `{title}`"
    yield from _docstring(cls)
    lines = textwrap.dedent(inspect.getsource(cls)).splitlines()
    declared = {_name_of(node): node for node in _definition(cls).body}
    members = MEMBERS[cls.__name__].split()
    methods = [name for name in members if isinstance(declared[name], ast.FunctionDef)]
    if fields := [_field(declared[name], lines) for name in members if name not in methods]:
        yield _code("\n".join(fields))
    for name in methods:
        member = getattr(cls, name)
        if name == "__init__":  # the class's docstring describes it
            yield _code(_signature(cls.__name__, member).removesuffix(" -> None"))
        else:
            yield f"#### `{cls.__name__}.{name}`"
            yield _code(_signature(name, member))
            yield from _docstring(member)


def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _name_of(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target)
    return getattr(node, "name", None)


def _field(node: ast.stmt, lines: list[str]) -> str:
    """Return a field's source, with the comment above it if it has none of its own."""
    start = node.lineno - 1
    while "  # " not in lines[node.lineno - 1] and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return textwrap.dedent("\n".join(lines[start : node.end_lineno]))


def _signature(name: str, member: Any) -> str:
    """Return a signature with its annotations as the source spells them, and its default values."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    node = _definition(function)
    returns = ast.unparse(node.returns).strip("'")
    if function is not member:  # a property
        return f"{name}: {returns}"
    arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
    annotations = {each.arg: ast.unparse(each.annotation) for each in arguments if each.annotation}
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        if each.name != "self":
            stars = "**" if each.kind is each.VAR_KEYWORD else ""
            default = "" if each.default is each.empty else f" = {each.default!r}"
            parameters.append(f"{stars}{each.name}: {annotations[each.name]}{default}")
    start = f"@classmethod\n{name}" if inspect.ismethod(function) else name
    line = f"{start}({', '.join(parameters)}) -> {returns}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{start}(", *(f"    {each}," for each in parameters), f") -> {returns}"])


def _docstring(value: object) -> Iterator[str]:
    """Yield the paragraphs of a docstring in Google's style, with its sections as lists."""
    for paragraph in (inspect.getdoc(value) or "").split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes", "Raises"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            items = (_unwrapped(entry).split(": ", 1) for entry in entries)
            yield f"**{title}**"
            yield "\n".join(f"- `{'`, `'.join(names.split(', '))}`: {it}" for names, it in items)
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {_unwrapped(body)}"
        elif paragraph:
            yield _unwrapped(paragraph)


def _unwrapped(text: str) -> str:
    return " ".join(text.split())


def _code(text: str) -> str:
    return f"```py\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
