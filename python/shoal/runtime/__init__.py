"""The places where scripts and libraries look for DeepSpeed's names."""

from shoal.runtime import lr_schedules, utils

__all__ = ["lr_schedules", "utils"]
