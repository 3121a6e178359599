"""DeepSpeed's Python API on Shoal's engine: `import shoal as deepspeed`."""

from shoal import _check_build  # noqa: F401

__version__ = "0.1.0"
