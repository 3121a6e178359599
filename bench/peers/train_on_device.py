"""SCRATCH MODEL DATA ROWS LR: the step of transformers' Trainer with `bf16=True`, in one process.

That is fp32 weights under autocast, clipping at 1, and torch's fused AdamW.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from bench.peers.device import DEVICE, now


def main(scratch: str, folder: str, data: str, rows: str, lr: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), float(lr), weight_decay=0, fused=True)
    tokens = torch.tensor([json.loads(line)["input_ids"] for line in Path(data).read_text().splitlines()])
    seconds, losses = [], []
    for batch in tokens.to(DEVICE).split(int(rows)):
        start = now()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(now() - start)
        losses.append(loss.item())
    peak = 0 if DEVICE.type == "cpu" else torch.accelerator.max_memory_allocated()
    Path(scratch, "result.json").write_text(json.dumps({"seconds": seconds, "loss": losses, "peak": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
