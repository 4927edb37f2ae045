"""The manual's pages, and the examples on them."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sgg
from sgg.data.synthetic import draw_scene

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "datasets/README.md"])
PUBLIC_MODULES = ("sgg", "sgg.plugins", "sgg.testing")
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# Such a line tells the reader, and the tests, why the rest of its block is not for right now.
MARK = re.compile(r"# (Needs (Visual Genome|a GPU|the network)|Takes (minutes|hours))\b")
SAVED = re.compile(r"Save this as `([^`]+)`[^\n]*\n\n```\w*\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Command(NamedTuple):
    words: list[str]
    mark: str | None
    variables: dict[str, str]  # of the environment, as in `NAME=value command`


def blocks(page, *languages):
    """Return the (language, text) of each example in one of `languages`."""
    return [
        (language, re.sub(f"^{indent}", "", text, flags=re.MULTILINE))
        for indent, language, text in FENCED.findall(page.read_text(encoding="utf-8"))
        if language in languages
    ]


def commands_in(block):
    mark = None
    for line in block.replace("\\\n", " ").splitlines():
        if found := MARK.match(line):
            mark = found[1]
        if words := shlex.split(line, comments=True):
            assigned = list(takewhile(re.compile(r"[A-Z_]+=").match, words))
            variables = dict(word.split("=", 1) for word in assigned)
            yield Command(words[len(assigned) :], mark, variables)


def commands(page):
    return [each for _, block in blocks(page, "sh", "bash") for each in commands_in(block)]


def write_scenes(path, numbers, folder="photos"):
    photos = path.parent / folder
    sgg.write(path, [draw_scene(photos / f"{n}.jpg", np.random.default_rng(n)) for n in numbers])
    return path
