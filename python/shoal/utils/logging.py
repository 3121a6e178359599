"""The logger that scripts reach as `deepspeed.utils.logger`."""

import logging
from collections.abc import Collection

import torch.distributed as dist

logger = logging.getLogger("shoal")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on the given ranks, of which -1 means all, and always outside a distributed job."""
    if not dist.is_initialized():
        logger.log(level, message)
    elif ranks and (-1 in ranks or dist.get_rank() in ranks):
        logger.log(level, "[Rank %d] %s", dist.get_rank(), message)
