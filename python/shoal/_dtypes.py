"""The dtypes that Shoal computes in, by the names that its flags give them."""

import torch

from shoal._native import InputError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_name(given: object) -> str:
    """Takes a torch dtype or any of its names."""
    word = str(given).lower().removeprefix("torch.")
    for name, dtype in DTYPES.items():
        if word == name or vars(torch).get(word) is dtype:
            return name
    raise InputError(f"dtype is {given}; use fp32, fp16 or bf16. To quantize, see mii.pipeline")
