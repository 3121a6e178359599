"""SCRATCH CONFIG FOLDER: saves transformers' new model for that JSON in bf16, with a stand-in tokenizer."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.parity.qwen_moe import write_tokenizer


def main(scratch: str, config: str, folder: str) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config)), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_tokenizer(Path(folder), model.config.vocab_size)
    Path(scratch, "result.json").write_text("{}")


if __name__ == "__main__":
    main(*sys.argv[1:])
