"""Measures Shoal beside its peers, on the same cores in the same run."""
