"""SCRATCH MODEL CONFIG FOLDER ROUNDS: one rank of DeepSpeed, which steps, saves, syncs and loads in turn."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from bench.peers.ranks import join_ranks
from bench.peers.train import fused_adamw


def sync_own_files(folder: Path) -> None:
    for path in (*folder.glob(f"*/zero_pp_rank_{dist.get_rank()}_*"), *folder.glob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def timed(action: Callable[[Path], object], folder: Path) -> float:
    """The seconds that the slowest rank takes."""
    dist.barrier()
    start = time.perf_counter()
    action(folder)
    dist.barrier()
    return time.perf_counter() - start


def main(scratch: str, model_folder: str, config_file: str, folder: str, rounds: str) -> None:
    rank, _ = join_ranks(scratch)
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).train()
    config = json.loads(Path(config_file).read_text())
    engine, *_ = deepspeed.initialize(model=model, optimizer=fused_adamw(model, config), config=config)

    def load(saved: Path) -> None:
        if engine.load_checkpoint(saved)[0] is None:  # It only warns.
            sys.exit(f"DeepSpeed found no checkpoint in {saved}")

    actions: dict[str, Callable[[Path], object]] = {
        "save": engine.save_checkpoint,
        "sync": sync_own_files,
        "load": load,
    }
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    row = torch.tensor([[0, 1]])
    for _ in range(int(rounds)):
        engine.backward(engine(input_ids=row, labels=row, use_cache=False).loss)
        engine.step()
        for name, action in actions.items():
            seconds[name].append(timed(action, Path(folder)))
        if rank == 0:
            shutil.rmtree(folder)
    if rank == 0:
        Path(scratch, "result.json").write_text(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
