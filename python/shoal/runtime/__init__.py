"""The places where scripts and libraries look for DeepSpeed's names."""

from shoal.runtime import engine, lr_schedules, utils, zero

__all__ = ["engine", "lr_schedules", "utils", "zero"]
