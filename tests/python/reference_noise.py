"""Runs transformers in training mode on Shoal's random numbers.

transformers still decides where the noise goes, at which rate and with which scale.
Only the draws are replaced.
"""

import contextlib
import re
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@np.errstate(over="ignore")
def splitmix64(state, index=0):
    value = state + (np.asarray(index, np.uint64) + np.uint64(1)) * INCREMENT
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@dataclass(frozen=True)
class Key:
    """The RandomKey of src/shoal/core/random.h. An array of labels gives an array of keys."""

    state: np.ndarray

    def derive(self, *labels):
        state = self.state
        for label in labels:
            for number in [len(label), *label.encode()] if isinstance(label, str) else [label]:
                state = splitmix64(splitmix64(state, number))
        return Key(state)

    def uniform(self, index):
        return torch.tensor((splitmix64(self.state, index) >> np.uint64(11)) * 2.0**-53)

    def uniform_like(self, tensor):
        return self.uniform(np.arange(tensor.numel())).view(tensor.shape)


class Draws:
    """Stands in for torch's random functions during the forward pass of one row."""

    def __init__(self, key, blocks, attention):
        self.key, self.blocks, self.attention = key, blocks, attention
        self.block, self.outputs = None, iter(["embedding"])
        self.undecided = iter(blocks)
        self.adapted = None  # The weight whose adapter's dropout comes next.

    def enter(self, block):
        self.block, self.outputs = block, iter([f"{block}.attention_output", f"{block}.mlp_output"])

    def dropout(self, x, p=0.5, training=True, inplace=False):
        assert training
        if self.adapted:
            draws, self.adapted = self.key.derive(self.adapted).uniform_like(x), None
        elif x.ndim == 4:
            _, heads, queries, keys = x.shape
            key = self.key.derive(f"{self.block}.{self.attention}.weights")
            key = key.derive(np.arange(heads)[:, None, None], np.arange(queries)[:, None])
            draws = key.uniform(np.arange(keys))
        else:
            draws = self.key.derive(next(self.outputs)).uniform_like(x)
        return x * (draws >= p) / (1 - p)

    def layer_drop(self, shape):
        return self.key.derive(f"{next(self.undecided)}.layer_drop").uniform(0)

    def jitter(self, x, low, high):
        return x.copy_(low + (high - low) * self.key.derive(f"{self.block}.router_jitter").uniform_like(x))


def training_mode(model, job, step):
    """For `reference.mean_loss`."""
    modules = dict(model.named_modules())
    in_decoder = set(model.get_decoder().modules())
    blocks = [
        name for name in modules if re.fullmatch(r".*\.(layers|h)\.\d+", name) and modules[name] in in_decoder
    ]
    children = (name for block in blocks for name, _ in modules[block].named_children())
    attention = next(
        name for name in children if name.endswith(("attn", "attention")) and name != "linear_attn"
    )
    step_key = Key(splitmix64(np.uint64(0))).derive("dropout", step)

    @contextlib.contextmanager
    def noise(row):
        index = next(index for index, other in enumerate(job.rows) if other is row)
        draws = Draws(step_key.derive(index), blocks, attention)
        with contextlib.ExitStack() as stack:
            for name in blocks:
                stack.enter_context(
                    modules[name].register_forward_pre_hook(lambda *_, name=name: draws.enter(name))
                )
            for name, module in modules.items():
                if adapted := re.fullmatch(r"base_model\.model\.(.*)\.lora_dropout\.default", name):
                    weight = f"{adapted[1]}.weight"
                    stack.enter_context(
                        module.register_forward_pre_hook(
                            lambda *_, weight=weight: setattr(draws, "adapted", weight)
                        )
                    )
            stack.enter_context(mock.patch("torch.nn.functional.dropout", draws.dropout))
            stack.enter_context(mock.patch("torch.rand", draws.layer_drop))
            stack.enter_context(
                mock.patch.object(torch.Tensor, "uniform_", lambda *args: draws.jitter(*args))
            )
            stack.callback(model.train().eval)
            yield

    return noise
