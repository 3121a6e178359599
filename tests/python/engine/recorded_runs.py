"""RECORD: the Python engine's runs for compare_builds.py, whose results go to the working folder.

Each run trains and saves. A second engine then resumes from the same run's checkpoint in RECORD.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

import shoal

PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {"bf16": {"enabled": True}}),
    "fp16": (torch.float16, {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}),
}
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}


def make_engine(stage, sections, optimizer):
    torch.manual_seed(0)
    layers = torch.nn.Linear(13, 37), torch.nn.LayerNorm(37), torch.nn.GELU(), torch.nn.Linear(37, 5)
    model = torch.nn.Sequential(*layers)
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "scheduler": SCHEDULE,
    }
    return shoal.initialize(model=model, optimizer=optimizer(model.parameters()), config=config | sections)[0]


def train(engine, dtype, rank, steps):
    generator, lines = torch.Generator().manual_seed(rank), []
    for _ in range(3 * steps):
        loss = engine(torch.randn(3, 13, generator=generator).to(dtype)).float().square().mean()
        engine.backward(loss)
        engine.step()
        counters = [engine.global_steps, engine.global_samples, engine.micro_steps, engine.skipped_steps]
        norm = engine.get_global_grad_norm()
        lines.append([loss.item(), norm and float(norm), engine.get_lr(), counters])
    return lines


def run_rank(rank, ranks, store, record):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    runs = [(stage, precision, torch.optim.AdamW) for stage in (0, 2, 3) for precision in PRECISIONS]
    for stage, precision, optimizer in [*runs, (1, "fp32", torch.optim.RMSprop)]:
        name, (dtype, sections) = f"stage{stage}-{precision}-ranks{ranks}", PRECISIONS[precision]
        engine = make_engine(stage, sections, optimizer)
        lines = train(engine, dtype, rank, steps=8)
        engine.save_checkpoint(name, client_state={"note": 1})
        engine = make_engine(stage, sections, optimizer)
        engine.load_checkpoint(str(record / name))
        lines += train(engine, dtype, rank, steps=2)
        engine.save_checkpoint(f"{name}-resumed")
        Path(f"{name}-rank{rank}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    import torch._dynamo  # Optimizers import it on first use, which would take each rank seconds.

    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (ranks, Path(scratch, "store").as_uri(), Path(sys.argv[1]))
            torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")
