"""python -m bench [WORKLOAD...]"""

import argparse

from bench import goals, limits, machine, processes, report
from bench.processes import BenchError
from bench.scoreboard import Scoreboard
from bench.sides import BUILD, ROOT, Setup
from bench.workloads import (
    adapters,
    checkpoint,
    collectives,
    contention,
    conversations,
    data,
    families,
    generate,
    grpo,
    offload,
    optimizer,
    perplexity,
    preferences,
    qlora,
    scaling,
    serve,
    speculation,
    structured,
    train,
)

WORKLOADS = {
    "train": train.run,
    "conversations": conversations.run,
    "qlora": qlora.run,
    "grpo": grpo.run,
    "preferences": preferences.run,
    "data": data.run,
    "optimizer": optimizer.run,
    "offload": offload.run,
    "checkpoint": checkpoint.run,
    "collectives": collectives.run,
    "generate": generate.run,
    "families": families.run,
    "serve": serve.run,
    "speculation": speculation.run,
    "structured": structured.run,
    "adapters": adapters.run,
    "perplexity": perplexity.run,
    "scaling": scaling.run,
    "contention": contention.run,
}
RESULTS = BUILD / "bench-results"
SCORES = RESULTS / "scores.json"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description="Measures Shoal beside its peers.")
    known = ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {known} (default: all)")
    parser.add_argument("--model", help="a folder or hub name, instead of the workloads' own models")
    parser.add_argument("--steps", type=int, default=2, help="timed steps a round, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets, against drift")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="run the sides whose name has this text; repeatable",
    )
    parser.add_argument(
        "--publish",
        action="store_true",
        help="run nothing, but write the newest scores into docs/benchmarks.md and its chart",
    )
    arguments = parser.parse_args()
    if arguments.publish and (arguments.workloads or arguments.model or arguments.only):
        parser.error("--publish runs nothing; run the workloads first, and then pass it alone")
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload '{name}'; choose from {known}")
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    setups = [
        Setup(arguments.model, arguments.steps, tuple(arguments.only), turn)
        for turn in range(arguments.rounds)
    ]
    board = Scoreboard.read(SCORES, machine.describe())
    print(f"{board.hardware}\n{limits.measured()}\n", flush=True)
    if not (arguments.only and board.limits):  # A few sides are too little to speak for the whole table.
        board.limits = str(limits.measured())
    measured = []
    for name in arguments.workloads or WORKLOADS:
        rounds = []
        for setup in setups:
            rounds.append(WORKLOADS[name](setup))
            limits.measured.cache_clear()  # On shared cores they drift as the speeds do.
        tables = [report.pooled(runs) for runs in zip(*rounds, strict=True) if runs[0].rows]
        for table in tables:
            print(report.markdown(table), flush=True)
        if tables:
            report.write_json(RESULTS / f"{name}.json", board.hardware, tables)
        if tables and not arguments.model:
            board.scores.update(goals.scores([table for table in tables if not table.faults]))
            board.write(SCORES)
        measured += tables
    if not measured:
        raise BenchError(f"--only {arguments.only} matches no side; try shoal, deepspeed or torch")
    if faults := [fault for table in measured for fault in table.faults]:
        raise BenchError("the sides did not do the same work:\n" + "\n".join(faults))
    if board.scores:
        print(f"### The newest score for each goal\n\n{board.markdown()}")


def main() -> None:
    arguments = parse_arguments()
    if arguments.publish:
        Scoreboard.read(SCORES, machine.describe()).publish(ROOT / "docs" / "benchmarks.md")
    else:
        run(arguments)


if __name__ == "__main__":
    with processes.as_program():
        main()
