"""Shoal beside transformers and torch on one device, with random weights of real models' shapes."""

import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import processes, report
from bench.generation import WITHOUT_DRAFTS, Reply, generate
from bench.processes import BenchError, Command
from bench.report import Row, Table
from bench.sides import Setup, shoal_program
from bench.workloads import offload
from bench.workloads.generate import Case, Result, disagreements
from bench.workloads.train import write_rows

WARM_UP_STEPS, TIMED_STEPS = 2, 8
STEPS = WARM_UP_STEPS + TIMED_STEPS
RATE = 1e-4
LARGE_GIB = 75  # A smaller device trains only the first model.


def shape(hidden: int, inner: int, layers: int, heads: int, key_heads: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    } | rest


@dataclass(frozen=True)
class Work:
    shapes: dict[str, dict[str, Any]]
    rows: int  # Of a training step.
    row_tokens: int
    decoding: list[Case]


MIXTURE = {
    "model_type": "granitemoe",
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 8,
}
FULL = Work(
    {
        "SmolLM2-135M": shape(576, 1536, 30, 9, 3),
        "SmolLM2-1.7B": shape(2048, 8192, 24, 32, 32),
        "Granite-1B-A400M": shape(1024, 512, 24, 16, 8, vocab_size=49155, **MIXTURE),
    },
    rows=8,
    row_tokens=1024,
    decoding=[Case("Decoding one sequence", 1, 512, 128), Case("Decoding 32 sequences", 32, 256, 64)],
)
SMALL = Work(
    {
        "tiny-dense": shape(64, 96, 2, 4, 2, vocab_size=1000),
        "tiny-experts": shape(64, 32, 2, 4, 2, vocab_size=1000, **MIXTURE),
    },
    rows=2,
    row_tokens=16,
    decoding=[Case("Decoding 3 sequences", 3, 16, 4)],
)


def write_model(folder: Path, config: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        (rows := Path(scratch, "rows.jsonl")).write_text('{"input_ids": [0, 1]}\n')
        words = [shoal_program("shoal"), "train", "--model", scratch, "--data", rows, "--output", folder]
        # Frozen layers need no optimizer state.
        flags = ["--random-init", "--steps", 0, "--dtype", "bf16", "--freeze", "*.layers.*"]
        processes.run(Command([*words, *flags], {"SHOAL_ACCELERATOR": "cpu"}))


def run_peer(env: dict[str, str], program: str, *arguments: object) -> dict[str, Any]:
    """In this interpreter, whose torch suits the device."""
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        words = [sys.executable, "-m", f"bench.peers.{program}", scratch, *arguments]
        processes.run(Command(words, env))
        result: dict[str, Any] = json.loads(Path(scratch, "result.json").read_text())
        return result


def training(model: Path, work: Work, peer: Callable[..., dict[str, Any]]) -> Iterator[Table]:
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        data, output = Path(scratch, "rows.jsonl"), Path(scratch, "output")
        write_rows(data, Setup(str(model), STEPS - 1, (), ranks=1), work.row_tokens, work.rows)
        words = [shoal_program("shoal"), "train", "--model", model, "--data", data, "--output", output]
        words += ["--ranks", 1, "--micro-batch", work.rows, "--seq-len", work.row_tokens, "--no-shuffle"]
        words += ["--lr", RATE, "--schedule", "constant", "--weight-decay", 0, "--max-grad-norm", 1]
        processes.run(Command([*words, "--dtype", "bf16", "--steps", STEPS]))
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        ours = {name: [line[name] for line in lines] for name in ("seconds", "loss")}
        theirs = peer("train_on_device", model, data, work.rows, RATE)
    rows = [
        Row("Shoal", ours["seconds"][WARM_UP_STEPS:], lines[-1].get("peak_device_bytes", 0), is_peer=False),
        Row("transformers", theirs["seconds"][WARM_UP_STEPS:], theirs["peak"], is_peer=True),
    ]
    agree = all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(ours["loss"], theirs["loss"], strict=True))
    faults = [] if agree else [f"Shoal has the losses {ours['loss']}, but transformers has {theirs['loss']}"]
    title = f"Training {model.name} in bf16, on {work.rows} rows of {work.row_tokens} tokens"
    yield Table(title, rows, work.rows * work.row_tokens, faults)


def optimizer(model: Path, _: Work, peer: Callable[..., dict[str, Any]]) -> Iterator[Table]:
    ours = json.loads(
        processes.run(Command([shoal_program("bench_optimizer"), model, "adamw", STEPS])).stdout
    )
    theirs = peer("optimizer", "torch_adamw", model, STEPS)
    rows = [
        Row("Shoal", ours["update_seconds"][WARM_UP_STEPS:], 0, is_peer=False),
        Row("Shoal, with the gradient norm", ours["step_seconds"][WARM_UP_STEPS:], 0, is_peer=False),
        Row("torch, fused", theirs["seconds"][WARM_UP_STEPS:], 0, is_peer=True),
    ]
    yield Table(f"AdamW step on {model.name}, in fp32", rows)


def decoding(model: Path, work: Work, peer: Callable[..., dict[str, Any]]) -> Iterator[Table]:
    jobs = [{"prompts": case.prompts(model), "new_tokens": case.decodes + 1} for case in work.decoding]
    done = peer("generate_transformers", model, json.dumps(jobs))["jobs"]
    for case, theirs in zip(work.decoding, done, strict=True):
        # Decoding starts in step, as it does for the peer, if all prompts take one pass.
        flags = ["--dtype", "bf16", "--max-batch-tokens", case.sequences * case.prompt_tokens]
        ours = generate(model, case.prompts(model), case.decodes + 1, *flags, *WITHOUT_DRAFTS)
        replies = [Reply(*reply) for reply in zip(theirs["token_ids"], theirs["logprobs"], strict=True)]
        results = {
            "Shoal": Result(case.step_seconds(ours.stats), ours.replies, 0),
            "transformers": Result(case.step_seconds(theirs), replies, 0),
        }
        rows = [Row(side, [result.step_seconds], 0, side != "Shoal") for side, result in results.items()]
        yield Table(f"{case.title} of {model.name}", rows, case.sequences, list(disagreements(results)))


def quantized(model: Path, work: Work, _: Callable[..., dict[str, Any]]) -> Iterator[Table]:
    for case in work.decoding:
        rows = []
        for weights in ("bf16", "int8", "int4"):
            flags = ["--dtype", "bf16", "--max-batch-tokens", case.sequences * case.prompt_tokens]
            flags += [] if weights == "bf16" else ["--quantize", weights]
            stats = generate(model, case.prompts(model), case.decodes + 1, *flags, *WITHOUT_DRAFTS).stats
            size = {"Weights, MiB": f"{stats['weight_bytes'] / 2**20:,.0f}"}
            rows.append(Row(weights, [case.step_seconds(stats)], 0, False, baseline="bf16", figures=size))
        yield Table(f"{case.title} of {model.name}, quantized", rows, case.sequences)


def offloading(model: Path, work: Work, _: Callable[..., dict[str, Any]]) -> Iterator[Table]:
    setup = Setup(str(model), timed_steps=3, only=("Shoal",), ranks=1)
    in_memory = [mode for mode in offload.MODES if mode is not offload.ON_DISK]
    yield offload.compare_modes(setup, offload.Work(work.rows, work.row_tokens, bf16=True), in_memory)


def run(
    device: str, gib: float, oracles: dict[str, str], small: bool, begin: Callable[[str, bool], bool]
) -> list[str]:
    """Prints the tables, and returns the names of the benchmarks that failed."""
    work, failed = SMALL if small or device == "cpu" else FULL, []
    peer = functools.partial(run_peer, oracles | {"SHOAL_PEER_DEVICE": device})
    for index, (name, config) in enumerate(work.shapes.items()):
        usual = [training, optimizer] * (index == 0 or gib >= LARGE_GIB) + [decoding]
        chosen = [
            workload
            for workload in (training, optimizer, decoding, quantized, offloading)
            if begin(f"{workload.__name__} of {name}", workload not in usual)
        ]
        if not chosen:
            continue
        with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
            write_model(model := Path(scratch, name), config)
            for workload in chosen:
                try:
                    for table in workload(model, work, peer):
                        print("", report.markdown(table), sep="\n", flush=True)
                        if table.faults:
                            raise BenchError("\n".join(table.faults))
                except BenchError as error:
                    failed.append(f"{workload.__name__} of {name}")
                    print(f"FAILED {failed[-1]}: {error}", flush=True)
    return failed
