"""Has the real DeepSpeed write deepspeed_checkpoints/. It needs bench/requirements.txt."""

import os
import random
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("deepspeed_checkpoints")
MODEL = FOLDER / "model"
ADAMW = {"lr": 2e-3, "betas": [0.8, 0.97], "eps": 1e-6}
DECAY, CLIPPING, BATCH, STEPS = 0.1, 0.5, 6, 3
FROZEN = "model.layers.0.mlp.up_proj.weight"
# Of one length, since DeepSpeed averages over ranks and not over tokens.
ROWS = [{"input_ids": random.Random(seed).choices(range(23), k=9)} for seed in range(2 * BATCH)]


@dataclass(frozen=True)
class Case:
    ranks: int
    zero: dict
    precision: dict = field(default_factory=dict)
    frozen: bool = False
    two_groups: bool = False  # The second holds the vectors, which do not decay.
    cpu_adam: bool = False  # DeepSpeed's own optimizer in place of torch's.


CASES = {
    "stage1": Case(3, {"stage": 1}, frozen=True),
    "stage2": Case(2, {"stage": 2, "round_robin_gradients": True}, two_groups=True, cpu_adam=True),
    "stage3": Case(3, {"stage": 3, "sub_group_size": 100}),
    "stage3_bf16": Case(2, {"stage": 3}, {"bf16": {"enabled": True}}, frozen=True, two_groups=True),
    "stage2_fp16": Case(  # Its first two steps overflow.
        2,
        {"stage": 2, "parameter_alignment": True},
        {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}},
        frozen=True,
    ),
}


def write_model():
    """Its sizes leave a remainder on two ranks and on three."""
    sizes = {"vocab_size": 23, "hidden_size": 11, "intermediate_size": 7, "head_dim": 8}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=1, tie_word_embeddings=True, initializer_range=0.3
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(MODEL)


def start_engine(case):
    import deepspeed

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    model.get_parameter(FROZEN).requires_grad_(not case.frozen)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": weights}]
    if case.two_groups:
        matrices, vectors = ([weight for weight in weights if weight.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    rule = deepspeed.ops.adam.DeepSpeedCPUAdam if case.cpu_adam else torch.optim.AdamW
    config = case.precision | {
        "train_micro_batch_size_per_gpu": BATCH // case.ranks,
        "gradient_clipping": CLIPPING,
        "zero_optimization": case.zero | {"reduce_bucket_size": 1000},
    }
    optimizer = rule(groups, weight_decay=DECAY, **ADAMW)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def whole_state(model):
    """The masters and moments, as the running engine reports them."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    state = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            state[name] = safe_get_full_fp32_param(weight)
            for moment in ("exp_avg", "exp_avg_sq"):
                state[f"{name}.{moment}"] = safe_get_full_optimizer_state(weight, moment)
    return {name: tensor.clone() for name, tensor in state.items()}


def run_rank(rank, name, store):
    case = CASES[name]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks))
    torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=case.ranks)
    engine = start_engine(case)
    for step in range(STEPS):
        rows = ROWS[step * BATCH % len(ROWS) :][:BATCH][rank :: case.ranks]
        ids = torch.tensor([row["input_ids"] for row in rows])
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()
    engine.save_checkpoint(FOLDER / name)
    if case.precision:  # No fp32 run can say exactly what these should hold.
        state = whole_state(engine.module)
        if rank == 0:
            save_file(state, FOLDER / name / "expected.safetensors")
    torch.distributed.destroy_process_group()


def main():
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True  # It only asks whether the CPU is fast at it.
    write_model()
    for name, case in CASES.items():
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (name, Path(scratch, "store"))
            torch.multiprocessing.start_processes(run_rank, arguments, case.ranks, start_method="fork")
        for script in (FOLDER / name).glob("*.py"):  # DeepSpeed copies its converters there.
            script.unlink()


if __name__ == "__main__":
    main()
