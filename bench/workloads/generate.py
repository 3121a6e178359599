"""Generation from 16-bit and quantized weights: `shoal generate` beside llama.cpp and transformers."""

import itertools
import json
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import limits, llama_cpp
from bench.generation import WITHOUT_DRAFTS, Reply, generate
from bench.processes import BenchError
from bench.report import Row, Table
from bench.sides import Setup, model_folder, run_peer

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite 1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
QUANTIZED = {"SmolLM2-1.7B": ["int4"], "Granite 1B-A400M": ["int8", "int4"]}
GGUF_KINDS = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
MEMORY_ALLOWANCE = 300 * 10**6  # What Shoal may take beyond its weights and the cache in use.
TOLERANCE = 0.05  # Of log-probabilities. llama.cpp rounds activations to fp16, and the others do not.
# Each side rounds the weights in its own way, and random prompts leave a model unsure.
TOLERANCES = {"fp16": TOLERANCE, "int8": 0.15, "int4": 1.0}


@dataclass(frozen=True)
class Case:
    """Its step is the prompt if it decodes nothing, and otherwise one pass that decodes every sequence."""

    title: str
    sequences: int
    prompt_tokens: int
    decodes: int

    @property
    def tokens_per_step(self) -> int:
        return self.sequences * (1 if self.decodes else self.prompt_tokens)

    def prompts(self, folder: Path) -> list[list[int]]:
        """Random tokens, none of them twice, so that no prefix is shared."""
        vocabulary = range(json.loads((folder / "config.json").read_text())["vocab_size"])
        tokens = iter(random.Random(0).sample(vocabulary, self.sequences * self.prompt_tokens))
        return [list(itertools.islice(tokens, self.prompt_tokens)) for _ in range(self.sequences)]

    def least_seconds(self, folder: Path, weights: str) -> float | None:
        tokens, cached = (
            (1, self.prompt_tokens + self.decodes // 2) if self.decodes else (self.prompt_tokens, 0)
        )
        shape = limits.Shape.of(folder)
        return (
            shape.pass_seconds(limits.measured(), weights, self.sequences, tokens, cached) if shape else None
        )

    def step_seconds(self, times: dict[str, float]) -> float:
        return times["decode_seconds"] / self.decodes if self.decodes else times["prompt_seconds"]


CASES = [
    Case("A prompt of 512 tokens", sequences=1, prompt_tokens=512, decodes=0),
    Case("Decoding one sequence", sequences=1, prompt_tokens=16, decodes=32),
    Case("Decoding 16 sequences", sequences=16, prompt_tokens=16, decodes=16),
]


@dataclass(frozen=True)
class Result:
    """Of one side on one case."""

    step_seconds: float
    replies: Sequence[Reply]
    peak_memory_bytes: int
    memory_limit_bytes: int | None = None
    load_seconds: float | None = None


def run_shoal(folder: Path, weights: str, case: Case) -> Result:
    # Decoding starts in step, as it does for the peers, if all prompts take one pass.
    budget = ["--max-batch-tokens", case.sequences * case.prompt_tokens] if case.decodes else []
    flags = ["--dtype", "fp16", *([] if weights == "fp16" else ["--quantize", weights]), *budget]
    generated = generate(folder, case.prompts(folder), case.decodes + 1, *flags, *WITHOUT_DRAFTS)
    stats = generated.stats
    if stats["decode_tokens"] != case.sequences * case.decodes or stats["shared_tokens"]:
        raise BenchError(f"{case.title}: Shoal did other work than the peers: {stats}")
    limit = int(stats["weight_bytes"] + stats["peak_cache_bytes"]) + MEMORY_ALLOWANCE
    return Result(
        case.step_seconds(stats), generated.replies, generated.peak_memory_bytes, limit, stats["load_seconds"]
    )


Job = tuple[Case, dict[str, Any]]  # With a peer's own options.


def run_jobs(
    program: str, weights: Path, folder: Path, jobs: Sequence[Job], settings: dict[str, str]
) -> Iterator[Result]:
    """A peer loads its weights once, and so has one peak memory for all its jobs."""
    orders = [{"prompts": case.prompts(folder), "new_tokens": case.decodes + 1} | own for case, own in jobs]
    output, memory = run_peer(program, weights, json.dumps(orders), settings=settings)
    for (case, _), done in zip(jobs, output["jobs"], strict=True):
        replies = [Reply(*reply) for reply in zip(done["token_ids"], done["logprobs"], strict=True)]
        yield Result(case.step_seconds(done), replies, memory)


# What a model's first round found to be faster, for each case.
flash_attention: dict[tuple[Path, Case], bool] = {}


def run_llama_cpp(folder: Path, weights: str) -> list[Result]:
    gguf = llama_cpp.converted(folder, GGUF_KINDS[weights])
    jobs = [
        (case, {"flash_attention": flash})
        for case in CASES
        for flash in (False, True)
        if flash_attention.get((gguf, case), flash) == flash
    ]
    results = run_jobs("generate_llama_cpp", gguf, folder, jobs, llama_cpp.settings())
    best: dict[Case, Result] = {}
    for (case, options), result in zip(jobs, results, strict=True):
        if case not in best or result.step_seconds < best[case].step_seconds:
            best[case], flash_attention[gguf, case] = result, options["flash_attention"]
    return list(best.values())


def run_transformers(folder: Path, _weights: str) -> list[Result]:
    return list(run_jobs("generate_transformers", folder, folder, [(case, {}) for case in CASES], {}))


SIDES: dict[str, Callable[[Path, str], list[Result]]] = {
    "Shoal": lambda folder, weights: [run_shoal(folder, weights, case) for case in CASES],
    "llama.cpp": run_llama_cpp,
    "transformers": run_transformers,
}


def gaps(ours: Reply, theirs: Reply) -> Iterator[float]:
    """Between the best tokens' log-probabilities, for as long as both sides have read the same tokens."""
    for place, (our, their) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
        yield abs(our - their)
        if ours.token_ids[place] != theirs.token_ids[place]:
            return


def disagreements(results: dict[str, Result], tolerance: float = TOLERANCE) -> Iterator[str]:
    """By the median, since rounding may send a token to other experts."""
    for one, other in itertools.combinations(results, 2):
        pairs = zip(results[one].replies, results[other].replies, strict=True)
        if not (gap := statistics.median(gap for pair in pairs for gap in gaps(*pair))) <= tolerance:
            yield f"the log-probabilities of '{one}' and '{other}' differ by {gap:.2g}"


def variants(setup: Setup) -> list[tuple[str, str, str]]:
    """Each model's label and name, with each form of its weights."""
    if name := setup.named_model:
        return [(name, name, weights) for weights in GGUF_KINDS]
    return [
        (label, name, weights)
        for label, name in MODELS.items()
        for weights in ["fp16", *QUANTIZED.get(label, [])]
    ]


def compare(setup: Setup, models: list[tuple[str, str, str]]) -> list[Table]:
    rows: dict[Case, list[Row]] = {case: [] for case in CASES}
    faults: dict[Case, list[str]] = {case: [] for case in CASES}
    for label, name, weights in models:
        ending = f", {label}" if weights == "fp16" else f" {weights}, {label}"
        # transformers is slow, and no target is a ratio to it, so it runs once and only on request.
        is_wanted = setup.names("transformers") and (setup.round, weights) == (0, "fp16")
        sides = [side for side in SIDES if side != "transformers" or is_wanted]
        measured = {
            side + ending: SIDES[side](model_folder(name), weights)
            for side in sides
            if setup.begin(side + ending)
        }
        for index, case in enumerate(CASES):
            results = {side: of_side[index] for side, of_side in measured.items()}
            faults[case] += [
                f"{case.title}: {fault}" for fault in disagreements(results, TOLERANCES[weights])
            ]
            rows[case] += [
                Row(
                    side,
                    [result.step_seconds],
                    result.peak_memory_bytes,
                    is_peer=False,
                    baseline=f"llama.cpp{ending}",
                    memory_limit_bytes=result.memory_limit_bytes,
                    figures={"Load, s": f"{result.load_seconds:.1f}" if result.load_seconds else ""},
                    least_seconds=case.least_seconds(model_folder(name), weights)
                    if "Shoal" in side
                    else None,
                )
                for side, result in results.items()
            ]
    return [Table(case.title, rows[case], case.tokens_per_step, faults[case]) for case in CASES]


def run(setup: Setup) -> list[Table]:
    return compare(setup, variants(setup))
