"""SCRATCH MODEL DATA CONFIG: one rank of DeepSpeed, a row a step, with its optimizer's time apart."""

import json
import os
import sys
import time
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from bench.peers.ranks import join_ranks
from bench.peers.train import fused_adamw


def make_engine(folder: str, config_file: str) -> deepspeed.DeepSpeedEngine:
    config = json.loads(Path(config_file).read_text())
    config |= {"wall_clock_breakdown": False, "zero_force_ds_cpu_optimizer": False}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if "zenflow" not in config["zero_optimization"]:
        return deepspeed.initialize(model=model, optimizer=fused_adamw(model, config), config=config)[0]
    engine = deepspeed.initialize(model=model, config=config)[0]  # ZenFlow needs its own optimizer.
    # In 0.20.3 that shuffles the elements of every matrix.
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder).state_dict())
    return engine


def main(scratch: str, folder: str, data: str, config: str) -> None:
    rank, ranks = join_ranks(scratch)
    engine = make_engine(folder, config)
    steps: dict[str, list[float]] = {"seconds": [], "optimizer_seconds": [], "loss": []}
    for line in Path(data).read_text().splitlines()[rank::ranks]:
        row = torch.tensor([json.loads(line)["input_ids"]])
        start = time.perf_counter()
        loss = engine(input_ids=row, labels=row, use_cache=False).loss
        engine.backward(loss)
        before_update = time.perf_counter()
        engine.step()
        steps["optimizer_seconds"].append(time.perf_counter() - before_update)
        dist.all_reduce(loss := loss.detach())  # Also makes the time that of the slowest rank.
        steps["seconds"].append(time.perf_counter() - start)
        steps["loss"].append(loss.item() / ranks)
    if rank == 0:
        Path(scratch, "result.json").write_text(json.dumps(steps))
    dist.barrier()
    os._exit(0)  # Leaving normally would wait for ZenFlow's worker, which the harness ends.


if __name__ == "__main__":
    main(*sys.argv[1:])
