"""The device on which a peer works. Only the check of an accelerator names another than the CPU."""

import os
import time

import torch

DEVICE = torch.device(os.environ.get("SHOAL_PEER_DEVICE", "cpu"))


def now() -> float:
    """The time at which all queued work is done."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()
