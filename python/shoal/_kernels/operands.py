"""Decides which tensors and dtypes Shoal's CPU kernels handle in place of ATen's."""

import functools
import re
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# With these, oneDNN multiplies 16-bit values directly, whereas Shoal's kernels widen them to fp32.
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: {"amx_bf16", "avx512_bf16", "bf16"},
    torch.float16: {"amx_fp16", "avx512_fp16", "asimdhp"},
}
_DTYPES = (torch.float32, *_NATIVE_INSTRUCTIONS)


@functools.cache
def slow_dtypes() -> frozenset[torch.dtype]:
    """The dtypes in which ATen's matrix products are slower than Shoal's on this CPU."""
    cpu = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    slow = {dtype for dtype, instructions in _NATIVE_INSTRUCTIONS.items() if not instructions & cpu}
    # MKL's fp32 products reach only the rate of AVX2 on AMD's CPUs.
    if {"AuthenticAMD", "avx512f"} <= cpu and torch.backends.mkl.is_available():
        slow.add(torch.float32)
    return frozenset(slow)


def are_plain(*tensors: Tensor) -> bool:
    """Whether they are ordinary CPU tensors with elements, and nothing traces or transforms them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or forward_ad._current_level >= 0:
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return all(
        type(one) in (Tensor, nn.Parameter)
        and one.is_cpu
        and one.layout == torch.strided
        and one.dtype in _DTYPES
        and not one.is_nested
        and one.numel() > 0
        for one in tensors
    )
