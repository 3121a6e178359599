"""Not DeepSpeed: this is Shoal under its name. `pip uninstall deepspeed` removes the name."""

import sys

from _shoal_as_deepspeed import Aliases

from shoal import *  # noqa: F403

# The release whose API Shoal follows. Libraries choose features by it.
__version__ = "0.20.3+shoal"
__version_major__, __version_minor__, __version_patch__ = 0, 20, 3

sys.meta_path.insert(0, Aliases("deepspeed", "shoal"))
