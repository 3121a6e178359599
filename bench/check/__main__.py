"""python -m bench.check"""

import argparse
import time

from bench import machine, processes
from bench.check import parity, speed
from bench.processes import BenchError, Command
from bench.sides import shoal_program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run check-accelerator", description="Tests and times Shoal on this machine's accelerator."
    )
    parser.add_argument("--small", action="store_true", help="a few tests and tiny models, as a trial")
    return parser.parse_args()


def count_gpus(report: str) -> int | None:
    """From the text of `shoal report`; None on the CPU."""
    lines = dict(line.split(": ", 1) for line in report.splitlines() if ": " in line)
    kind = lines["accelerator"].split(",")[0]
    if kind == "cpu":
        return None
    if lines[kind].startswith("not usable"):
        raise BenchError(f"{kind} is {lines[kind]}")
    return len(lines[kind].split(";")[0].split(", "))


def run(arguments: argparse.Namespace) -> None:
    start = time.monotonic()
    report = processes.run(Command([shoal_program("shoal"), "report"])).stdout
    print(f"{machine.describe()}\n{report}", flush=True)
    gpus = count_gpus(report)
    failed = parity.run(gpus, arguments.small)
    failed += speed.run(gpus, arguments.small)
    print(f"The check took {time.monotonic() - start:.0f} s, without the build.", flush=True)
    if failed:
        raise BenchError(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    with processes.as_program():
        run(parse_arguments())
