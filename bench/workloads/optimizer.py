"""The optimizer's step alone, in one process, on fp32 tensors of the model's shapes."""

import json
from collections.abc import Iterator

from bench import limits, processes
from bench.report import Row, Table
from bench.sides import Setup, run_peer, shoal_program

# For each rule, the peers' names and what bench.peers.optimizer calls them.
PEERS = {
    "AdamW": {"torch AdamW, fused": "torch_adamw", "DeepSpeedCPUAdam": "deepspeed_adamw"},
    "Muon": {"DeepSpeed Muon, gram": "deepspeed_muon"},
}


def least_seconds(setup: Setup, rule: str) -> float | None:
    shape = limits.Shape.of(setup.model_folder)
    if shape is None:
        return None
    if rule == "Muon":
        return shape.muon_operations() / limits.measured().fp32
    return 28 * shape.weights / limits.measured().update  # Four fp32 values are read, and three written.


def measure(setup: Setup, rule: str) -> Iterator[Row]:
    least = least_seconds(setup, rule)
    if setup.begin(side := f"Shoal {rule}"):
        words = [shoal_program("bench_optimizer"), setup.model_folder, rule.lower(), setup.steps]
        finished = processes.run(processes.Command(words))
        times, memory = json.loads(finished.stdout), finished.peak_memory_bytes
        # The first is what a peer's step() does. The second is what a training step pays.
        yield Row(side, times["update_seconds"][1:], memory, is_peer=False, least_seconds=least)
        yield Row(f"{side}, with the gradient norm", times["step_seconds"][1:], memory, is_peer=False)
    for side, name in PEERS[rule].items():
        if setup.begin(side):
            times, memory = run_peer("optimizer", name, setup.model_folder, setup.steps)
            yield Row(side, times["seconds"][1:], memory, is_peer=True, least_seconds=least)


def run(setup: Setup) -> list[Table]:
    return [
        Table(f"{rule} step on {setup.model}: fp32, one process", list(measure(setup, rule)))
        for rule in PEERS
    ]
