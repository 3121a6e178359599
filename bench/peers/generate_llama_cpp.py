"""SCRATCH GGUF JOBS: llama.cpp generates through its C interface. A job also says `flash_attention`."""

import ctypes
import os
import sys
from typing import Any

import llama_cpp as api
import numpy as np

from bench.peers.greedy import Rows, run_jobs


class LlamaCpp:
    def __init__(self, gguf: str) -> None:
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.load_mode = api.LLAMA_LOAD_MODE_NONE  # Mapped weights get no huge pages, and are not counted.
        self._model = api.llama_model_load_from_file(gguf.encode(), options)
        if not self._model:
            sys.exit(f"llama.cpp cannot load {gguf}")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._context = self._batch = None
        self._position = 0

    def set_up_for(self, job: dict[str, Any]) -> "LlamaCpp":
        if self._context:
            api.llama_batch_ext_free(self._batch)
            api.llama_free(self._context)
        options = api.llama_context_default_params()
        options.n_seq_max = len(job["prompts"])
        options.n_ctx = options.n_seq_max * (len(job["prompts"][0]) + job["new_tokens"])
        options.n_threads = options.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
        options.kv_unified = True
        options.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if job["flash_attention"]
            else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = api.llama_init_from_model(self._model, options)
        if not self._context:
            sys.exit("llama.cpp cannot make a context")
        self._batch = api.llama_batch_ext_init(self._context)
        return self

    def restart(self) -> None:
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        self._position = 0

    def logits(self, tokens: Rows, wanted: int = 1) -> Any:
        """For the last `wanted` tokens of each sequence."""
        api.llama_batch_ext_clear(self._batch)
        for sequence, row in enumerate(tokens):
            for position, token in enumerate(row, self._position):
                index = api.llama_batch_ext_add_token(self._batch, sequence, token)
                api.llama_batch_ext_set_pos(self._batch, index, ctypes.byref(api.llama_pos(position)))
                if position >= self._position + len(row) - wanted:
                    api.llama_batch_ext_set_output_logits(self._batch, index, True)
        self._position += len(tokens[0])
        if code := api.llama_process(self._context, api.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            sys.exit(f"llama_process returned {code}")
        shape = (len(tokens) * wanted, self._vocabulary)
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), shape)


def main(scratch: str, gguf: str, jobs: str) -> None:
    run_jobs(scratch, jobs, LlamaCpp(gguf).set_up_for)


if __name__ == "__main__":
    main(*sys.argv[1:])
