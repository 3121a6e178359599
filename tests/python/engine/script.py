"""A training script for a launcher. With --apart, each rank acts as if it had a host of its own."""

import os
import sys
from pathlib import Path

import torch
from compare import Mlp, compare

import shoal

if "--apart" in sys.argv:
    os.environ["SHOAL_HOST_GROUP"] = os.environ["RANK"]
shoal.init_distributed()
for stage in (0, 2, 3):
    compare(Mlp, stage, accumulate=2)
route = "shared memory" if "/memfd:" in Path("/proc/self/maps").read_text() else "torch.distributed"
print(f"matches over {route}\n", end="")
torch.distributed.destroy_process_group()
