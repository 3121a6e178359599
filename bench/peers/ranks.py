"""How a peer's ranks meet."""

import os
from pathlib import Path

import torch.distributed as dist


def join_ranks(scratch: str) -> tuple[int, int]:
    """Returns the rank and their count. They meet in a file: torch's TCP store listens on every interface."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=Path(scratch, "store").as_uri(), rank=rank, world_size=ranks)
    return rank, ranks
