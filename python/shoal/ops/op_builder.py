"""DeepSpeed's op builders. Everything in Shoal is built ahead of time, so they compile nothing."""

import types
from typing import Any

from shoal._lacking import lacking


class OpBuilder:
    NAME = ""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> Any:
        """Scripts call it to compile ahead of training. The raw kernels that it used to return are absent."""
        return lacking(f"{self.name} extension", "the raw kernels", "use the optimizers of shoal.ops")

    jit_load = load


class _LackingBuilder(OpBuilder):
    def is_compatible(self, verbose: bool = False) -> bool:
        return False

    def load(self, verbose: bool = False) -> Any:
        raise NotImplementedError(f"Shoal does not have the op of DeepSpeed's {type(self).__name__}")

    jit_load = load


class AsyncIOBuilder(OpBuilder):
    NAME = "async_io"


class CPUAdagradBuilder(OpBuilder):
    NAME = "cpu_adagrad"


class CPUAdamBuilder(OpBuilder):
    NAME = "cpu_adam"


class CPULionBuilder(OpBuilder):
    NAME = "cpu_lion"


class FusedAdamBuilder(OpBuilder):
    NAME = "fused_adam"


class FusedLambBuilder(OpBuilder):
    NAME = "fused_lamb"


class FusedLionBuilder(OpBuilder):
    NAME = "fused_lion"


class UtilsBuilder(OpBuilder):
    NAME = "utils"


def __getattr__(name: str) -> type[OpBuilder]:
    if not name.endswith("Builder"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return types.new_class(name, (_LackingBuilder,))
