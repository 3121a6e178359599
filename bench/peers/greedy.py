"""The timed loop that both generating peers share."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Rows = list[list[int]]  # For each sequence, the same number of tokens.
WARM_UP_TOKENS = 4


class Model(Protocol):
    def restart(self) -> None:
        """Forgets every sequence."""

    def logits(self, tokens: Rows) -> Any:
        """Appends the tokens to their sequences. Returns an array [sequences, vocabulary], for the last."""


def generate(model: Model, prompts: Rows, new_tokens: int) -> dict[str, Any]:
    """Only the passes are timed, and not the choice of tokens."""
    model.restart()
    tokens, seconds, chosen, logprobs = prompts, [], [], []
    for _ in range(new_tokens):
        start = time.perf_counter()
        logits = model.logits(tokens)
        seconds.append(time.perf_counter() - start)
        tokens = logits.argmax(-1, keepdims=True).tolist()
        chosen.append(logits.argmax(-1))
        logprobs.append(-np.log(np.exp(logits - logits.max(-1, keepdims=True)).sum(-1)))
    return {
        "prompt_seconds": seconds[0],
        "decode_seconds": sum(seconds[1:]),
        "token_ids": np.transpose(chosen).tolist(),
        "logprobs": np.transpose(logprobs).tolist(),
    }


def run_jobs(scratch: str, jobs: str, model_for: Callable[[dict[str, Any]], Model]) -> None:
    """`jobs` is JSON: a list of objects with `prompts`, `new_tokens` and whatever `model_for` reads."""
    results = []
    for job in json.loads(jobs):
        model = model_for(job)
        generate(model, [job["prompts"][0][:WARM_UP_TOKENS]], 1)
        results.append(generate(model, job["prompts"], job["new_tokens"]))
    Path(scratch, "result.json").write_text(json.dumps({"jobs": results}))
