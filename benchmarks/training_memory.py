"""Resident memory of a training run on the drawn scenes, at step 2,000 against step 200.

python benchmarks/training_memory.py [KEY VALUE ...]

It reads /proc, so it runs on Linux only.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from sgg.data.synthetic import write_scenes

EARLY, LATE, WINDOW = 200, 2000, 50


def resident_megabytes(pid: int) -> float:
    found = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(folder: Path, settings: list[str]) -> tuple[float, float]:
    """Return the median over the steps just before each mark, as memory swings within a step."""
    write_scenes(folder / "vg", train=300, test=1)
    data = str(folder / "vg/VG-SGG-with-attri.h5")
    command = [
        sys.executable,
        "-m",
        "sgg",
        "train",
        "--skip-test",
        "--config-file",
        "scenes_small.yaml",
    ]
    command += ["DATASETS.TRAIN", data, "DATASETS.VAL", data, "OUTPUT_DIR", str(folder / "run")]
    command += ["MODEL.ROI_RELATION_HEAD.USE_GT_BOX", "True", "SOLVER.MAX_ITER", str(LATE + 10)]
    command += ["SOLVER.LOG_PERIOD", "1", "SOLVER.VAL_PERIOD", "100", *settings]
    readings = {}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr
        for line in run.stderr:
            if (found := re.search(r"iter: (\d+)", line)) and int(found[1]) <= LATE:
                readings[int(found[1])] = resident_megabytes(run.pid)
    if run.returncode:
        sys.exit(line)
    early, late = (median(readings[mark - n] for n in range(WINDOW)) for mark in (EARLY, LATE))
    return early, late


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        early, late = measure(Path(scratch), sys.argv[1:])
    print(f"step {EARLY}: {early:.0f} MB, step {LATE}: {late:.0f} MB, ratio {late / early:.3f}")
