"""python -m bench.parity MODEL"""

import argparse
import statistics
import sys
from pathlib import Path

from bench import processes
from bench.parity.compare import Comparison, compare
from bench.parity.oracle import DTYPES
from bench.peers.download import fetch
from bench.processes import BenchError

SHOWN_LINES = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run compare",
        description="Checks Shoal's greedy tokens and their log-probabilities against transformers.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("model", metavar="MODEL", help="a folder or hub name")
    parser.add_argument("--prompt", default="DeepSpeed is", metavar="TEXT", help="the text to continue")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="end tokens do not stop")
    parser.add_argument("--dtype", choices=DTYPES, default="fp16", help="passed to shoal generate")
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N", help="Shoal's ranks")
    arguments = parser.parse_args()
    if min(arguments.max_new_tokens, arguments.tensor_parallel) < 1:
        parser.error("--max-new-tokens and --tensor-parallel must be at least 1")
    return arguments


def model_folder(name: str) -> Path:
    try:
        return Path(name if Path(name).is_dir() else fetch(name))
    except (OSError, ValueError) as error:
        raise BenchError(f"'{name}' is no folder, and cannot be downloaded: {error}") from error


def show(comparison: Comparison) -> None:
    generated, differences = comparison.generated, comparison.differences
    errors = [step.error for step in comparison.steps]
    print(f"Largest rank: {generated.stats['weight_bytes'] / 2**20:,.0f} MiB of weights, ", end="")
    print(f"{generated.peak_memory_bytes / 2**20:,.0f} MiB in all")
    if comparison.oracle_error:
        print(
            f"Judged against fp64, from which transformers' fp32 is up to {comparison.oracle_error:.1e} away"
        )
    print(
        f"Error of the log-probabilities: median {statistics.median(errors):.1e}, largest {max(errors):.1e}"
    )
    print(f"Same token: {len(errors) - len(differences)} of {len(errors)}")
    for step in differences[:SHOWN_LINES]:
        print(f"  {step}")
    print(f"Same whole text: {'no' if differences else 'yes'}", flush=True)


def run(arguments: argparse.Namespace) -> None:
    ranks = ["--tensor-parallel", arguments.tensor_parallel] if arguments.tensor_parallel > 1 else []
    folder = model_folder(arguments.model)
    comparison = compare(folder, [arguments.prompt], arguments.max_new_tokens, arguments.dtype, *ranks)
    print(f"{arguments.prompt}{comparison.generated.replies[0].text}\n")
    show(comparison)
    if faults := comparison.faults:
        sys.exit("\n  ".join([f"FAILED, in {len(faults)} places:", *faults[:SHOWN_LINES]]))
    print("PASSED")


if __name__ == "__main__":
    with processes.as_program():
        run(parse_arguments())
