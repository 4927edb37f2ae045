"""The start-up jobs of the speed benchmark: whole commands, against `python -c "import torch"`."""

import compileall
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import sgg

HEADERS = ["Whole command", "Seconds", "Times importing torch", "Target"]


def measure(folder: Path, device: str, repeats: int) -> list[list[object]]:
    """Return a row for each command. They take turns, and the first round only warms the disk."""
    photo, export = folder / "small.jpg", folder / "export"
    # pip compiles an installed package, and a checkout may be told not to store its bytecode.
    compileall.compile_dir(Path(sgg.__file__).parent, quiet=1)
    if not export.exists():
        _seconds("-m", "sgg", "export", "open-vocab", "--out", export)
    predict = ("-m", "sgg", "predict", photo)
    commands = [
        ('python -c "import torch"', ("-c", "import torch"), None),
        ("sgg predict photo.jpg", (*predict, "--device", device), 1.8),
        ("The same with --fast", (*predict, "--device", device, "--fast"), None),
        ("The same with an export", (*predict, "--model", export), 0.8),
    ]
    _, *rounds = ([_seconds(*words) for _, words, _ in commands] for _ in range(repeats + 1))
    times = [*map(median, zip(*rounds, strict=True))]
    return [
        [title, took, took / times[0], target]
        for (title, _, target), took in zip(commands, times, strict=True)
    ]


def _seconds(*words: object) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start
