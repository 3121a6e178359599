"""SCRATCH MODEL JOBS: transformers generates in its fastest dtype: fp32 on most CPUs, and bf16 on a GPU."""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.peers.device import DEVICE
from bench.peers.greedy import Rows, run_jobs


class Transformers:
    def __init__(self, folder: str) -> None:
        dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length.
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).eval()
        self._cache = None

    def restart(self) -> None:
        self._cache = None

    def logits(self, tokens: Rows) -> Any:
        with torch.inference_mode():
            output = self._model(
                torch.tensor(tokens, device=DEVICE), past_key_values=self._cache, logits_to_keep=1
            )
        self._cache = output.past_key_values
        return output.logits[:, -1].float().cpu().numpy()


def main(scratch: str, folder: str, jobs: str) -> None:
    model = Transformers(folder)
    run_jobs(scratch, jobs, lambda _: model)


if __name__ == "__main__":
    main(*sys.argv[1:])
