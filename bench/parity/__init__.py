"""Checks what `shoal generate` gives against transformers. See docs/models.md."""
