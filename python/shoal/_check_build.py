"""Importing this makes sure that the native module is there, and was built for the installed torch."""

from pathlib import Path

import torch

_REBUILD = (
    "build it for this torch with `pip install --no-build-isolation --no-cache-dir --force-reinstall "
    "--no-deps PATH_TO_SHOAL`, or in a checkout with `./run build`"
)


def _check() -> None:
    module = Path(__file__).with_name("_native.so").resolve()
    if not module.exists():
        raise ImportError(f"Shoal's native module {module} is missing; {_REBUILD}")
    built_for = module.with_name("torch-version.txt").read_text().strip()
    # LibTorch's C++ interface may change with any release. What follows the + only names the device.
    if built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"Shoal was built for torch {built_for}, but this is {torch.__version__}; {_REBUILD}"
        )


_check()
