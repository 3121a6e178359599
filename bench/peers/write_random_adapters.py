"""SCRATCH MODEL RANK FOLDER...: saves a PEFT adapter on all linear layers in each folder, in fp32."""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def main(scratch: str, model: str, rank: str, *folders: str) -> None:
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=int(rank), target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for folder in folders:
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    Path(scratch, "result.json").write_text("{}")


if __name__ == "__main__":
    main(*sys.argv[1:])
