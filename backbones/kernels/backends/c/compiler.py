"""Compile generated C on first use, and keep it on disk."""

import atexit
import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

# -O1 with fused multiply-adds runs as fast as -O2 on straight-line code and compiles much sooner.
_FLAGS = ["-O1", "-ffp-contract=fast", "-march=native", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC", "-shared"]
_GCC_FLAGS = ["-fexpensive-optimizations", "-fno-tree-ter", "-fno-tree-reassoc"]


class Compiler(NamedTuple):
    """A C compiler that works on this machine."""

    command: list[str]
    macros: str  # its predefined ones, which name its version and every feature of this processor that it uses

    @property
    def vector_bytes(self) -> int:
        """The width of the processor's vector registers."""
        if "__AVX512F__" in self.macros:
            return 64
        return 32 if "__AVX__" in self.macros else 16


@cache
def find_compiler() -> Compiler | None:
    """$CC or cc, with OpenMP if it has it; None, with a warning, if it cannot build a library."""
    name = shlex.split(os.environ.get("CC") or "cc")
    for threads in (["-fopenmp"], []):
        command = [*name, *_FLAGS, *threads]
        try:
            macros = _run([*command, "-dM", "-E"], "")
            with tempfile.TemporaryDirectory() as folder:
                _run([*command, "-o", f"{folder}/probe.so"], "#include <math.h>\nint probe;")
        except (OSError, subprocess.CalledProcessError):
            continue
        if "__clang__" not in macros:
            command += _GCC_FLAGS
        return Compiler(command, macros)
    logger.warning("No working C compiler (%s): using the slower plain torch path. Install gcc or set CC.", name[0])
    return None


def _run(command: list[str], source: str) -> str:
    command = [*command, "-x", "c", "-", "-lm"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def cache_folder() -> Path:
    """Where compiled kernels are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "range-e3" / "kernels"


@cache
def _writable_folder() -> Path:
    """Where new kernels go: the cache, or a folder of this process where the cache is read-only."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="range-e3-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    logger.warning("Compiling kernels into %s, once for each kind of model.", folder)
    return folder


def shipped_source(name: str) -> str:
    """The text of a C file beside this module."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def load_library(source: str, compiler: Compiler) -> ctypes.CDLL:
    """From the cache, or compiled into it. The source gets prelude.h, and may include runtime.h."""
    # The headers are pasted in, so that the cache's key covers them.
    source = shipped_source("prelude.h") + source.replace('#include "runtime.h"', shipped_source("runtime.h"))
    key = "\0".join([source, *compiler.command, *sorted(compiler.macros.splitlines())])
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not os.access(path, os.R_OK):
        path = _writable_folder() / path.name
        _compile(source, compiler, path)
    return ctypes.CDLL(str(path))


def _compile(source: str, compiler: Compiler, path: Path) -> None:
    """Built aside and renamed, so processes that fill the cache together never see half a file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder) / path.name
        try:
            _run([*compiler.command, "-o", str(built)], source)
        except subprocess.CalledProcessError as error:
            raise RuntimeError(f"{compiler.command[0]} failed on a kernel:\n{error.stderr[-2000:]}") from None
        with built.open("rb") as file:  # or a crash of the machine could leave an empty library in the cache
            os.fsync(file.fileno())
        built.replace(path)
