"""Run tests with each dependency at the lower bound that pyproject.toml declares.

    python tools/lower_bounds.py [--folder DIR] [PYTEST ARGUMENTS]

The environment is made in DIR. It borrows torch, torchvision and the test tools from the one that
runs this script.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
BORROWED = ("torch", "torchvision")  # gigabytes, and in a build that suits the machine
TESTS = (
    "tests/formats",
    "tests/io",
    "tests/evaluation",
    "tests/visualize/test_drawing.py",
    "tests/cli/test_data.py",
    "tests/cli/test_fetch.py",
    "tests/cli/test_score.py",
    "tests/cli/test_compare.py",
    "tests/config/test_load.py",
    "tests/models/detectors/test_hub.py",
)


def lowest_versions() -> dict[str, str]:
    """Return each dependency's lower bound, by name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    bounds = {}
    for requirement in map(Requirement, project["dependencies"]):
        versions = [each.version for each in requirement.specifier if each.operator == ">="]
        if not versions:
            raise ValueError(f"{requirement.name} has no lower bound. Give one in pyproject.toml.")
        bounds[requirement.name] = versions[0]
    return bounds


def install(folder: Path) -> Path:
    """Make the environment, or bring it up to date, and return its Python."""
    venv.create(folder, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", {"base": str(folder), "platbase": str(folder)})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    python = Path(paths["scripts"], "python")
    pins = [f"{name}=={low}" for name, low in lowest_versions().items() if name not in BORROWED]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *pins], check=True)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/lower-bounds")
    args, tests = parser.parse_known_args()
    python = install(args.folder.absolute())
    # A borrowed release may announce a pytest plug-in that the older one lacks.
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [str(python), "-m", "pytest", *(tests or TESTS)]
    return subprocess.run(command, cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
