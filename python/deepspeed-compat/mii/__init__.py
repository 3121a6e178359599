"""Not DeepSpeed-MII: this is Shoal under its name. `pip uninstall deepspeed` removes the name."""

from shoal.mii import *  # noqa: F403

__version__ = "0.3.4+shoal"
