"""DeepSpeed's optimizer classes and op builders."""

from shoal.ops import adagrad, adam, lamb, lion, op_builder

__all__ = ["adagrad", "adam", "lamb", "lion", "op_builder"]
