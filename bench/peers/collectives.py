"""SCRATCH PEER BATCHES [BYTES CALLS]...: the loop of bench/native/time_all_reduce.h, for a peer in Python."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from bench.peers.ranks import join_ranks

AllReduce = Callable[[torch.Tensor], object]


def deepspeed_all_reduce() -> AllReduce | None:
    """The operator itself, without DeepSpeed's Python around it. None if this CPU cannot run it."""
    from deepspeed.comm.torch import build_shm_op

    module = build_shm_op()
    if module is None or module.vector_kernel_level() < 1:
        return None
    module.initialize(dist.get_world_size(), dist.get_rank())
    operator: AllReduce = torch.ops.deepspeed.inference_all_reduce_.default
    return operator


def time_batches(all_reduce: AllReduce, size: int, batches: int, calls: int) -> list[float]:
    start_values = (torch.arange(size // 4) % 251 + 1).float() * 2.0**-100
    expected = (start_values.double() * 3 * 2.0 ** (calls - 1)).float()
    values = torch.empty_like(start_values)
    seconds = []
    for _ in range(batches):
        torch.mul(start_values, dist.get_rank() + 1, out=values)
        dist.barrier()
        all_reduce(torch.zeros(1))  # Ranks leave Gloo's barrier further apart than a small call takes.
        start = time.perf_counter()
        for _ in range(calls):
            all_reduce(values)
        seconds.append((time.perf_counter() - start) / calls)
        if not values.equal(expected):
            sys.exit("the sums are wrong")
    return seconds


def main(scratch: str, peer: str, batches: str, *plan: str) -> None:
    rank, _ = join_ranks(scratch)
    all_reduce = deepspeed_all_reduce() if peer == "deepspeed" else dist.all_reduce
    sizes = zip(map(int, plan[::2]), map(int, plan[1::2]), strict=True)
    seconds = [time_batches(all_reduce, size, int(batches), calls) for size, calls in sizes if all_reduce]
    if rank == 0:
        Path(scratch, "result.json").write_text(json.dumps({"seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
