"""./run check-accelerator, and the folder that lets it run offline."""
