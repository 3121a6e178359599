"""python -m bench.check"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench import machine, processes
from bench.check import parity, speed
from bench.processes import BenchError, Command
from bench.sides import shoal_program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run check-accelerator", description="Tests and times Shoal on this machine's accelerator."
    )
    parser.add_argument("--small", action="store_true", help="a few tests and tiny models, as a trial")
    parser.add_argument(
        "--only", action="append", default=[], metavar="TEXT", help="run the parts whose name has this text"
    )
    return parser.parse_args()


@dataclass(frozen=True)
class Accelerator:
    kind: str
    gpus: int | None = None
    gib: float = 0  # Of the first.


def chosen_accelerator(report: str) -> Accelerator:
    """From the text of `shoal report`."""
    lines = dict(line.split(": ", 1) for line in report.splitlines() if ": " in line)
    kind = lines["accelerator"].split(",")[0]
    if kind == "cpu":
        return Accelerator(kind)
    if lines[kind].startswith("not usable"):
        raise BenchError(f"{kind} is {lines[kind]}")
    names, memory = lines[kind].split("; ")[:2]
    amount, unit = memory.split()[:2]
    return Accelerator(kind, len(names.split(", ")), float(amount) if unit == "GiB" else 0)


def run(arguments: argparse.Namespace) -> None:
    start = time.monotonic()
    report = processes.run(Command([shoal_program("shoal"), "report"])).stdout
    print(f"{machine.describe()}\n{report}", flush=True)
    chosen = chosen_accelerator(report)
    ran: list[str] = []

    def begin(part: str, on_request: bool = False) -> bool:
        wanted = any(text in part for text in arguments.only) if arguments.only else not on_request
        ran.extend([part] * wanted)
        return wanted

    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        oracles = parity.find_oracles(Path(scratch))
        failed = parity.run(chosen.gpus, oracles, arguments.small, begin)
        if oracles is not None:
            failed += speed.run(chosen.kind, chosen.gib, oracles, arguments.small, begin)
    if not ran:
        raise BenchError("--only matches no part; try 'offload' or 'decoding of SmolLM2-135M'")
    print(f"The check took {time.monotonic() - start:.0f} s, without the build.", flush=True)
    if failed:
        raise BenchError(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    with processes.as_program():
        run(parse_arguments())
