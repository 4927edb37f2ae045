"""Builds csrc/ into two plain C libraries with ninja. Everything else is in pyproject.toml."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# Run by path: importing `sgg` may need packages that a build environment lacks.
SOURCES = runpy.run_path(str(ROOT / "sgg" / "native" / "sources.py"))

COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{ROOT / 'csrc'}"]
# A fused multiply-add rounds differently, so results would depend on the instruction set.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"]
# Machine code for one of these also runs on the later GPUs of the same major version.
GPU_GENERATIONS = (70, 75, 80, 90, 100, 120)


@dataclass(frozen=True)
class Toolchain:
    compile: list[str]
    link: list[str]
    libraries: list[str]


def cpu_toolchain() -> Toolchain:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    return Toolchain(
        compile=[*compiler, *COMMON_FLAGS, *HOST_FLAGS, "-pthread", "-Wall", "-Wextra"],
        link=[*compiler, "-shared", "-pthread"],
        libraries=["-ldl"] if sys.platform == "linux" else [],
    )


def cuda_toolchain() -> Toolchain:
    nvcc = SOURCES["find_nvcc"]()
    known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    generations = [number for number in GPU_GENERATIONS if f"compute_{number}" in known]
    # The driver compiles the PTX for any GPU that has no machine code here.
    targets = [*(f"sm_{number}" for number in generations), f"compute_{generations[0]}"]
    architectures = [f"-arch=compute_{generations[0]}", f"-code={','.join(targets)}"]
    compiler = [nvcc, *architectures, "-Wno-deprecated-gpu-targets"]
    return Toolchain(
        compile=[*compiler, *COMMON_FLAGS, "-fmad=false", f"-Xcompiler={','.join(HOST_FLAGS)}"],
        link=[*compiler, "-shared"],
        # A private copy of the CUDA runtime, so that it need not be the version that torch uses.
        libraries=["-cudart=static", "-Xlinker=--exclude-libs=ALL"],
    )


def ninja_file(backend: str, toolchain: Toolchain, library: str) -> str:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def escaped(path: Path) -> str:
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    lines = [
        "rule compile",
        f"  command = {command(toolchain.compile)} $own_flags -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {command(toolchain.link)} $in -o $out {command(toolchain.libraries)}",
    ]
    units = [path for path in SOURCES["files"](backend) if path.suffix != ".h"]
    objects = [f"{path.parent.name}_{path.stem}.o" for path in units]
    for path, target in zip(units, objects, strict=True):
        lines.append(f"build {target}: compile {escaped(path)}")
        if path.name == "source_digest.cpp":
            lines.append(f"  own_flags = -DSGG_SOURCE_DIGEST={SOURCES['digest'](backend)}ULL")
        if path.stem in ("attention", "pointwise", "winograd"):  # torch's own kernels fuse too
            lines.append("  own_flags = -ffp-contract=fast")
    lines.append(f"build {library}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def find_ninja() -> str:
    try:
        import ninja
    except ImportError:
        return "ninja"
    return shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        *packages, backend = fullname.split(".")
        return str(Path(*packages, SOURCES["library_name"](backend)))

    def build_extension(self, ext: Extension) -> None:
        backend = ext.name.rpartition(".")[2]
        target = Path(self.get_ext_fullpath(ext.name))
        # If this build fails, an earlier one must not be shipped in its place.
        target.unlink(missing_ok=True)
        if not SOURCES["BUILD_HERE"]:
            self.warn(f"the {backend} kernels do not build on Windows; slower versions will serve")
            return
        if backend == "cuda" and SOURCES["find_nvcc"]() is None:
            print("nvcc was not found, so the CUDA kernels are not built")
            return
        folder = Path(self.build_temp, backend)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            toolchain = cuda_toolchain() if backend == "cuda" else cpu_toolchain()
            rules = ninja_file(backend, toolchain, target.name)
            (folder / "build.ninja").write_text(rules, encoding="utf-8")
            subprocess.run([find_ninja(), "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"the {backend} kernels were not built; slower versions will serve: {error}")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / target.name, target)


class BuildWithConfigs(build_py):
    """The configs lie beside the package, where the original's commands look for them."""

    def run(self) -> None:
        package = Path(self.build_lib, "sgg")
        # setuptools only adds to its build folder, so a file deleted since would still be shipped.
        if package.resolve() != ROOT / "sgg":
            shutil.rmtree(package, ignore_errors=True)
        super().run()
        if not self.editable_mode:
            shutil.copytree(ROOT / "configs", package / "configs")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"sgg.native.{name}", [], optional=True) for name in ("cpu", "cuda")],
    cmdclass={
        "build_ext": BuildWithNinja,
        "build_py": BuildWithConfigs,
        "bdist_wheel": WheelForAnyPython,
    },
)
