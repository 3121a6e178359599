"""Generation from 16-bit weights: `shoal generate` beside llama.cpp and transformers."""

import itertools
import json
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import llama_cpp
from bench.generation import Reply, generate
from bench.processes import BenchError
from bench.report import Row, Table
from bench.sides import Setup, model_folder, run_peer

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite 1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MEMORY_ALLOWANCE = 300 * 10**6  # What Shoal may take beyond its weights and the cache in use.
TOLERANCE = 0.05  # Of log-probabilities. llama.cpp rounds activations to fp16, and the others do not.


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


def run_shoal(folder: Path, case: Case) -> Result:
    # Decoding starts in step, as it does for the peers, if all prompts take one pass.
    budget = ["--max-batch-tokens", case.sequences * case.prompt_tokens] if case.decodes else []
    generated = generate(folder, case.prompts(folder), case.decodes + 1, "--dtype", "fp16", *budget)
    stats = generated.stats
    if stats["decode_tokens"] != case.sequences * case.decodes or stats["shared_tokens"]:
        raise BenchError(f"{case.title}: Shoal did other work than the peers: {stats}")
    limit = int(stats["weight_bytes"] + stats["peak_cache_bytes"]) + MEMORY_ALLOWANCE
    return Result(case.step_seconds(stats), generated.replies, generated.peak_memory_bytes, limit)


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


def run_llama_cpp(folder: Path) -> list[Result]:
    jobs = [
        (case, {"flash_attention": flash})
        for case in CASES
        for flash in (False, True)
        if flash_attention.get((folder, case), flash) == flash
    ]
    results = run_jobs("generate_llama_cpp", llama_cpp.converted(folder), folder, jobs, llama_cpp.settings())
    best: dict[Case, Result] = {}
    for (case, options), result in zip(jobs, results, strict=True):
        if case not in best or result.step_seconds < best[case].step_seconds:
            best[case], flash_attention[folder, case] = result, options["flash_attention"]
    return list(best.values())


def run_transformers(folder: Path) -> list[Result]:
    return list(run_jobs("generate_transformers", folder, folder, [(case, {}) for case in CASES], {}))


SIDES: dict[str, Callable[[Path], list[Result]]] = {
    "Shoal": lambda folder: [run_shoal(folder, case) for case in CASES],
    "llama.cpp": run_llama_cpp,
    "transformers": run_transformers,
}


def gaps(ours: Reply, theirs: Reply) -> Iterator[float]:
    """Between the best tokens' log-probabilities, for as long as both sides have read the same tokens."""
    for place, (our, their) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
        yield abs(our - their)
        if ours.token_ids[place] != theirs.token_ids[place]:
            return


def disagreements(results: dict[str, Result]) -> Iterator[str]:
    """By the median, since rounding may send a token to other experts."""
    for one, other in itertools.combinations(results, 2):
        pairs = zip(results[one].replies, results[other].replies, strict=True)
        if not (gap := statistics.median(gap for pair in pairs for gap in gaps(*pair))) <= TOLERANCE:
            yield f"the log-probabilities of '{one}' and '{other}' differ by {gap:.2g}"


def run(setup: Setup) -> list[Table]:
    rows: dict[Case, list[Row]] = {case: [] for case in CASES}
    faults: dict[Case, list[str]] = {case: [] for case in CASES}
    for label, name in ({setup.named_model: setup.named_model} if setup.named_model else MODELS).items():
        # transformers is slow, and no target is a ratio to it, so it runs once.
        sides = [side for side in SIDES if side != "transformers" or setup.round == 0]
        measured = {
            f"{side}, {label}": SIDES[side](model_folder(name))
            for side in sides
            if setup.begin(f"{side}, {label}")
        }
        for index, case in enumerate(CASES):
            results = {side: of_side[index] for side, of_side in measured.items()}
            faults[case] += [f"{case.title}: {fault}" for fault in disagreements(results)]
            rows[case] += [
                Row(
                    side,
                    [result.step_seconds],
                    result.peak_memory_bytes,
                    is_peer=False,
                    baseline=f"llama.cpp, {label}",
                    memory_limit_bytes=result.memory_limit_bytes,
                )
                for side, result in results.items()
            ]
    return [Table(case.title, rows[case], case.tokens_per_step, faults[case]) for case in CASES]
