"""SCRATCH OPTIMIZER MODEL STEPS: times a peer's step() on random fp32 tensors of the model's shapes."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.peers.device import DEVICE, now

Weights = dict[str, torch.nn.Parameter]
RATES = {"lr": 1e-4, "weight_decay": 0.01}


def torch_adamw(weights: Weights) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights.values(), fused=True, **RATES)


def deepspeed_adamw(weights: Weights) -> torch.optim.Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(weights.values(), **RATES)


def deepspeed_muon(weights: Weights) -> torch.optim.Optimizer:
    """What `"type": "Muon"` builds at stage 0, with the fastest AdamW for the other tensors."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    get_accelerator().is_fp16_supported = lambda: False  # Or `gram` would work in fp16 on some CPUs.
    hidden = [weight for name, weight in weights.items() if weight.ndim == 2 and ".layers." in name]
    others = [weight for name, weight in weights.items() if weight.ndim != 2 or ".layers." not in name]
    groups = [
        {"params": hidden, "use_muon": True, "ns_method": "gram", **RATES},
        {"params": others, "use_muon": False, **RATES},
    ]
    return MuonWithAuxAdam(groups, adam_optimizer=torch.optim.AdamW, adam_optimizer_kwargs={"fused": True})


OPTIMIZERS = {build.__name__: build for build in (torch_adamw, deepspeed_adamw, deepspeed_muon)}


def random_weights(folder: str) -> Weights:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = {}
    for name, described in model.named_parameters():
        weights[name] = torch.nn.Parameter(torch.empty(described.shape, device=DEVICE).normal_(std=0.02))
        weights[name].grad = torch.empty_like(weights[name])
    return weights


def main(scratch: str, name: str, folder: str, steps: str) -> None:
    weights = random_weights(folder)
    optimizer = OPTIMIZERS[name](weights)
    seconds = []
    for _ in range(int(steps)):
        for weight in weights.values():
            weight.grad.normal_(std=1e-3)  # Anew, since DeepSpeed's Muon overwrites it.
        start = now()
        optimizer.step()
        seconds.append(now() - start)
    Path(scratch, "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
