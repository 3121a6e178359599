"""Shoal's Python package. It has no training API yet: use the `shoal` program."""

__version__ = "0.1.0"
