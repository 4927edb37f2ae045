"""Reading, marking and comparing stored files, for the tests of every release."""

import json
from pathlib import Path

import pytest
import torch

MARK = 0.125  # put in place of stored numbers, to tell reused work from repeated work


def read_json(path):
    return json.loads(Path(path).read_bytes())


def records(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def files(folder, pattern):
    return {path: path.read_bytes() for path in Path(folder).glob(pattern)}


def assert_matches(found, expected, where=""):
    """Floats may differ by rounding, and a mapping may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key in expected:
            assert_matches(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for place, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(*pair, f"{where}/{place}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-6), where
    else:
        assert found == expected, where


def trained_tensors(path):
    """Return the float tensors of a checkpoint of one process, with those of its shard."""
    checkpoint = torch.load(path)
    tensors = checkpoint["model"]
    for shard in checkpoint["training"].get("shards", ()):
        tensors |= torch.load(Path(path).parent / shard)["model"]
    weights = {name: t for name, t in tensors.items() if "/" not in name}  # no optimizer state
    return {name: t.contiguous() for name, t in weights.items() if t.is_floating_point()}
