"""An in-place all-reduce of fp32 values on two ranks of one host. Every side checks its sums."""

import functools
import json
from collections.abc import Callable

from bench import limits, processes
from bench.report import Row, Table
from bench.sides import Setup, progress, run_peer, shoal_program

KIB, MIB = 2**10, 2**20

# The calls in a timed batch, by size. Each doubles the values, so fp32 has room for about 200.
CALLS = {4 * KIB: 200, 32 * KIB: 200, 256 * KIB: 100, MIB: 50, 8 * MIB: 10, 64 * MIB: 3}
BATCHES_PER_STEP = 3

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "core:overload-allowed", "-n", 2]
ON_THIS_HOST = {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}

Times = list[list[float]]  # Seconds a call, by size and batch.


def run_program(starter: list[object], name: str, plan: list[int]) -> Times:
    finished = processes.run(processes.Command([*starter, shoal_program(name), *plan], ON_THIS_HOST))
    return [json.loads(line) for line in finished.stdout.splitlines()]


def run_in_python(peer: str, plan: list[int]) -> Times:
    times: Times = run_peer("collectives", peer, *plan, ranks=2)[0]["seconds"]
    return times


SIDES: dict[str, Callable[[list[int]], Times]] = {
    "Shoal": functools.partial(run_program, [], "bench_collectives"),
    "Open MPI": functools.partial(run_program, MPIRUN, "bench_open_mpi"),
    "DeepSpeed shared memory": functools.partial(run_in_python, "deepspeed"),
    "torch Gloo": functools.partial(run_in_python, "gloo"),
}


def least_seconds(size: int) -> float | None:
    """Each rank reads and writes its values once. That is a limit only if no cache holds them."""
    return 2 * 2 * size / limits.measured().update if size >= 64 * MIB else None


def run(setup: Setup) -> list[Table]:
    plan = [1 + BATCHES_PER_STEP * setup.timed_steps, *(number for pair in CALLS.items() for number in pair)]
    measured = {side: measure(plan) for side, measure in SIDES.items() if setup.begin(side)}
    for side in [side for side, times in measured.items() if not times]:
        progress(f"warning: {side} cannot run on this CPU")
        del measured[side]
    return [
        Table(
            f"All-reduce of {f'{size // MIB} MiB' if size >= MIB else f'{size // KIB} KiB'}: fp32, 2 ranks",
            [
                Row(side, times[index][1:], 0, side != "Shoal", least_seconds=least_seconds(size))
                for side, times in measured.items()
            ],
            bytes_per_step=size,
            in_microseconds=True,
        )
        for index, size in enumerate(CALLS)
    ]
