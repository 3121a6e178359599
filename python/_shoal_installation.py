"""Finds Shoal's native files, and is the `shoal` command of an installed wheel.

It stands outside the package because importing that imports torch, which takes seconds.
"""

import importlib.metadata
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_MODULE = Path(__file__).parent / "shoal" / "_native.so"  # In a checkout, a link into the build folder.
_REBUILD = (
    "build it for this torch with `pip install --no-build-isolation --no-cache-dir --force-reinstall "
    "--no-deps PATH_TO_SHOAL`, or in a checkout with `./run build`"
)


def program() -> Path:
    return _MODULE.resolve().parent / "bin" / "shoal"


def check_build(torch_version: str) -> None:
    """Raises an ImportError unless the native files are there, and were built for that torch."""
    if not _MODULE.exists():
        raise ImportError(f"Shoal's native module {_MODULE.resolve()} is missing; {_REBUILD}")
    built_for = _MODULE.resolve().with_name("torch-version.txt").read_text().strip()
    # LibTorch's C++ interface may change with any release. What follows the + only names the device.
    if built_for.partition("+")[0] != torch_version.partition("+")[0]:
        raise ImportError(f"Shoal was built for torch {built_for}, but this is {torch_version}; {_REBUILD}")


def run_program(*leading: str) -> NoReturn:
    """Becomes the program, with these arguments before this process's own."""
    try:
        check_build(importlib.metadata.version("torch"))
    except ImportError as error:
        sys.exit(f"error: {error}")
    os.environ.setdefault("SHOAL_PYTHON", sys.executable)  # For the scripts that `shoal launch` starts.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program(), [str(program()), *leading, *sys.argv[1:]])
