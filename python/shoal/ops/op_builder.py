"""DeepSpeed's op builders. Everything in Shoal is built ahead of time, so they compile nothing."""

import functools
from typing import Any

from shoal._lacking import lacking

# The builders whose features Shoal has, and the names of their ops. Any other reports itself incompatible.
_OPS = {
    "AsyncIOBuilder": "async_io",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPUAdamBuilder": "cpu_adam",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLambBuilder": "fused_lamb",
    "FusedLionBuilder": "fused_lion",
    "UtilsBuilder": "utils",
}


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


@functools.cache
def __getattr__(name: str) -> type[OpBuilder]:
    if not name.endswith("Builder"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    op = _OPS.get(name, "")
    return type(name, (OpBuilder if op else _LackingBuilder,), {"NAME": op})
