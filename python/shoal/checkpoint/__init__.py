from shoal.checkpoint import utils

__all__ = ["utils"]
