"""SCRATCH MODEL JOBS: transformers generates in fp32, which on most CPUs is its fastest."""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.peers.greedy import Rows, run_jobs


class Transformers:
    def __init__(self, folder: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._cache = None

    def restart(self) -> None:
        self._cache = None

    def logits(self, tokens: Rows) -> Any:
        with torch.inference_mode():
            output = self._model(torch.tensor(tokens), past_key_values=self._cache, logits_to_keep=1)
        self._cache = output.past_key_values
        return output.logits[:, -1].numpy()


def main(scratch: str, folder: str, jobs: str) -> None:
    model = Transformers(folder)
    run_jobs(scratch, jobs, lambda _: model)


if __name__ == "__main__":
    main(*sys.argv[1:])
