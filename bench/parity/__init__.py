"""Checks what `shoal generate` gives against transformers. See docs/parity.md."""
