"""On the simulated device: the GPU that a script names, offload_states, and edits of weights."""

import argparse
import copy
import os
import types

import pytest
import torch
from comparing import report
from shoal.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

import shoal
from shoal import _native

PLAIN = torch.nn.Linear(7, 5)
FP32_BYTES = 4 * sum(weight.numel() for weight in PLAIN.parameters())


def start(stage, gpu):
    config = {
        "train_batch_size": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": stage},
    }
    model = copy.deepcopy(PLAIN).to("simulated:3")
    return shoal.initialize(argparse.Namespace(device_rank=gpu), model, config=config)[0]


def train(engine):
    engine.backward(engine(torch.arange(14).view(2, 7).bfloat16().to(engine.device)).sum())
    engine.step()
    return shoal.utils.safe_get_full_fp32_param(engine.weight).cpu()


os.environ["LOCAL_RANK"] = "3"
shoal.init_distributed("gloo", rank=0, world_size=1)
# torch wants a module for each kind of device, with the means to autocast on it.
module = types.ModuleType("simulated")
module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch._register_device_module("simulated", module)
with pytest.raises(ValueError, match="device_rank is 1, but this process uses simulated:3"):
    start(2, 1)
for stage in (2, 3):
    engine, undisturbed = start(stage, 3), start(stage, 3)
    engine.optimizer.offload_states([OffloadStateTypeEnum.optim_states], OffloadDeviceEnum.cpu)
    assert _native.reload_states(engine._native) == 2 * FP32_BYTES
    assert torch.equal(train(engine), train(undisturbed))
    engine.offload_states()
    assert torch.equal(train(engine), train(undisturbed))
    assert _native.reload_states(engine._native) == 3 * FP32_BYTES
    engine.offload_states()
    engine.reload_states()
    assert _native.reload_states(engine._native) == 0
    assert torch.equal(train(engine), train(undisturbed))
    engine.optimizer.param_groups[0]["lr"] = 0
    engine.weight.data.fill_(0.25)
    assert (train(engine) == 0.25).all()
    backup, engine.weight.data = engine.weight.detach(), engine.weight.data * 2
    assert (train(engine) == 0.5).all() and (backup.cpu() == 0.25).all()
    report(f"stage {stage}")

# Off the CPU, a fingerprint is made of sums, which must not miss values that only change places or signs.
values = torch.randn(24, 1000).bfloat16()
variants = (values, values.clone(), values.flip(0), values.flip(1), -values, values.roll(4093))
first, same, *others = (_native.fingerprint(one.to("simulated:3")).cpu() for one in variants)
assert torch.equal(first, same) and not any(torch.equal(first, other) for other in others)
