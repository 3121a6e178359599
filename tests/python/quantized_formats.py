"""Writes random matrices in each quantized format, and computes what they stand for in torch.

A function of FORMATS takes a module's name and its numbers of outputs and inputs. It returns the tensors to
store, and the plain weight in fp32.
"""

import functools
import json

import torch
from safetensors.torch import save_file
from tiny_models import copy_with_config, read_weights

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
WHOLE = 10**6  # A block that covers its axis.


def pack(codes, bits, dtype=torch.int32):
    """Packs the last axis into words, from their lowest bits."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % (8 * dtype.itemsize)))
    return (stream.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8).contiguous().view(dtype)


def in_blocks(shape, block):
    return [-(-size // extent) for size, extent in zip(shape, block, strict=True)]


def spread(values, shape, block):
    """Gives each weight its block's value."""
    rows, columns = (torch.arange(size) // extent for size, extent in zip(shape, block, strict=True))
    return values.float()[..., rows, :][..., columns]


def random_scales(shape, largest_code, dtype):
    return ((0.5 + torch.rand(shape)) * 0.2 / largest_code).to(dtype)


def random_fp8(shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape) * torch.rand(shape) ** 6 * 300).clamp(-448, 448).to(dtype)


def fp8(module, *shape, block=(16, 24), ending="weight_scale_inv", scale_type=torch.float32):
    codes, scales = random_fp8(shape), random_scales(in_blocks(shape, block), 100, scale_type)
    plain = codes.float() * spread(scales, shape, block)
    if scale_type == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    parts = {"weight": codes, ending: scales.squeeze() if block[0] == WHOLE else scales}
    return named(module, parts | {"activation_scale": torch.tensor(0.5)}), plain


def mxfp4(module, outputs, inputs, parameter="weight"):
    """A stack of three experts, whose plain form has the inputs first."""
    codes = torch.randint(16, (3, outputs, inputs))
    powers = torch.randint(118, 124, (3, outputs, inputs // 32), dtype=torch.uint8)
    blocks = pack(codes, 4, torch.uint8).unflatten(-1, (-1, 16))
    plain = FP4[codes] * 2.0 ** (spread(powers, (outputs, inputs), (1, 32)) - 127)
    return named(module, {f"{parameter}_blocks": blocks, f"{parameter}_scales": powers}), plain.mT


# What GPTQModel subtracts from the packed zero points, word by word. At 3 bits it stopped with release 7.
GPTQMODEL_WORDS = {2: [0x55555555], 3: [0o4444444444, 0o22222222222, 0o11111111111], 4: [0x11111111]}


def gptq(module, outputs, inputs, bits=4, group=48, shuffled=False, shift=1, by_words=False):
    count = -(-inputs // group)
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    codes, zeros = torch.randint(2**bits, (outputs, inputs)), torch.randint(2**bits, (count, outputs))
    scales = random_scales((count, outputs), 2**bits, torch.float16)
    stored_zeros = pack(zeros if by_words else zeros - shift, bits)
    if by_words:
        words = stored_zeros.shape[1]
        stored_zeros -= torch.tensor(GPTQMODEL_WORDS[bits] * words)[:words].int()
    parts = {"qweight": pack(codes, bits).T, "qzeros": stored_zeros, "scales": scales}
    if group != WHOLE:  # The oldest files have no index.
        parts["g_idx"] = groups.int()
    return named(module, parts), (codes - zeros[groups].T) * scales[groups].T.float()


def awq(module, outputs, inputs):
    def interleaved(codes):
        return pack(codes.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2), 4)

    groups = torch.arange(inputs) // 32
    codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(16, (inputs // 32, outputs))
    scales = random_scales(zeros.shape, 16, torch.float16)
    parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales}
    return named(module, parts), ((codes - zeros[groups]) * scales[groups].float()).T


def compressed_integers(module, *shape, bits=4, block=(1, 32), packed=True, symmetric=True, shuffled=False):
    half, blocks = 2 ** (bits - 1), in_blocks(shape, block)
    codes, scales = torch.randint(-half, half, shape), random_scales(blocks, half, torch.bfloat16)
    zeros = torch.zeros(blocks) if symmetric else torch.randint(-half, half, blocks)
    parts = {"weight": codes.to(torch.int8)}
    if packed:
        parts = {"weight_packed": pack(codes + half, bits), "weight_shape": torch.tensor(shape)}
    if not symmetric:
        parts["weight_zero_point"] = pack(zeros.T + half, bits).T if packed else zeros.to(torch.int8)
    order = torch.randperm(shape[1]) if shuffled else torch.arange(shape[1])
    if shuffled:
        parts["weight_g_idx"] = (order // block[1]).int()
    plain = (codes - spread(zeros, shape, block)[:, order]) * spread(scales, shape, block)[:, order]
    return named(module, parts | {"weight_scale": scales}), plain


def compressed_fp4(module, *shape, group):
    codes, blocks = torch.randint(16, shape), in_blocks(shape, (1, group))
    parts = {"weight_packed": pack(codes, 4, torch.uint8)}
    if group == 16:
        parts["weight_scale"] = (100 + 300 * torch.rand(blocks)).to(torch.float8_e4m3fn)
        parts["weight_global_scale"] = torch.tensor([7013.5])
        scales = parts["weight_scale"].float() / parts["weight_global_scale"]
    else:
        parts["weight_scale"] = torch.randint(118, 124, blocks, dtype=torch.uint8)
        scales = 2.0 ** (parts["weight_scale"].float() - 127)
    return named(module, parts), FP4[codes] * spread(scales, shape, (1, group))


def bitsandbytes_4bit(module, *shape, kind="nf4", nested=False, storage=torch.uint8):
    count, book = shape[0] * shape[1], torch.randn(16)
    codes, blocks = torch.randint(16, (count,)), torch.arange(count) // 192
    state = {"quant_type": kind, "blocksize": 192, "dtype": "bfloat16", "shape": shape}
    parts = {"absmax": (absmax := random_scales(int(blocks[-1]) + 1, 2, torch.float32))}
    if nested:
        state |= {"nested_blocksize": 7, "nested_dtype": "float32", "nested_offset": 0.1}
        inner, inner_book = torch.randint(256, absmax.shape), torch.randn(256)
        outer = random_scales(-(-len(absmax) // 7), 8, torch.float32)
        parts = {"absmax": inner.byte(), "nested_absmax": outer, "nested_quant_map": inner_book}
        absmax = inner_book[inner] * outer[torch.arange(len(absmax)) // 7] + 0.1
    parts["quant_map"] = book
    parts[f"quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode())).byte()
    weight = (codes[::2] << 4 | codes[1::2]).byte().view(storage)[:, None]
    plain = (book[codes] * absmax[blocks]).view(shape)
    return named(f"{module}.weight", parts) | {f"{module}.weight": weight}, plain


def bitsandbytes_8bit(module, *shape):
    codes, largest = torch.randint(-127, 128, shape), random_scales(shape[0], 1, torch.float32)
    parts = {"weight": codes.to(torch.int8), "SCB": largest, "weight_format": torch.tensor(0).byte()}
    return named(module, parts), codes * (largest[:, None] / 127)


def named(module, parts):
    return {f"{module}.{name}": part.contiguous() for name, part in parts.items()}


def method(name, write, settings=None, **options):
    return {"quant_method": name} | (settings or {}), functools.partial(write, **options)


def gptqmodel(quantizer, bits, by_words=True):
    settings = {"bits": bits, "group_size": 48, "meta": {"quantizer": quantizer}}
    return method("gptq", gptq, settings, bits=bits, by_words=by_words)


def compressed(form, schemes, write, **options):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": weights} for i, weights in enumerate(schemes)}
    settings = {"format": form, "config_groups": groups, "sparsity_config": {}, "transform_config": {}}
    return method("compressed-tensors", write, settings, **options)


INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
E4M3 = {"type": "float", "num_bits": 8}
E2M1 = {"type": "float", "num_bits": 4}
FORMATS = {
    "fp8": method("fp8", fp8, {"weight_block_size": [16, 24]}),
    "fp8_powers": method("fp8", fp8, block=(128, 128), scale_type=torch.float8_e8m0fnu),
    "fp8_tensor": method("fp8", fp8, {"weight_block_size": None}, block=(WHOLE, WHOLE)),
    "fp8_mistral": method(
        "fp8", fp8, block=(WHOLE, WHOLE), ending="qscale_weight", scale_type=torch.bfloat16
    ),
    "mxfp4": method("mxfp4", mxfp4),
    **{
        f"gptq{bits}": method("gptq", gptq, {"bits": bits, "group_size": 48}, bits=bits)
        for bits in (2, 3, 4, 8)
    },
    "gptqmodel_2bit": gptqmodel("gptqmodel:0.9.9", bits=2),
    "gptqmodel_4bit": gptqmodel(["gptqmodel:7.7.0"], bits=4),
    "gptqmodel6_3bit": gptqmodel(["optimum:1.24.0", "gptqmodel:6.0.3"], bits=3),
    "gptqmodel7_3bit": gptqmodel(["gptqmodel:7.0.0"], bits=3, by_words=False),
    "gptq_act_order": method("gptq", gptq, {"bits": 4, "group_size": 48, "desc_act": True}, shuffled=True),
    "gptq_v2": method("gptq", gptq, {"group_size": -1, "checkpoint_format": "gptq_v2"}, group=WHOLE, shift=0),
    "gptq_dynamic": method("gptq", gptq, {"bits": 4, "dynamic": {"+:.*": {"bits": 8}}}, bits=8),
    "awq": method("awq", awq, {"bits": 4, "group_size": 32, "version": "GEMM"}),
    "compressed_int4": compressed("pack-quantized", [INT4], compressed_integers),
    "compressed_int3_zeros": compressed(
        "pack-quantized",
        [INT4 | {"num_bits": 3, "symmetric": False}],
        compressed_integers,
        bits=3,
        symmetric=False,
    ),
    "compressed_act_order": compressed("pack-quantized", [INT4], compressed_integers, shuffled=True),
    "compressed_int8": compressed(
        "int-quantized",
        [INT8 | {"symmetric": False}],
        compressed_integers,
        bits=8,
        block=(1, WHOLE),
        packed=False,
        symmetric=False,
    ),
    "compressed_mixed": compressed(
        "mixed-precision", [E4M3, INT4, INT8], compressed_integers, bits=8, block=(1, WHOLE)
    ),
    "compressed_fp8_block": compressed(
        "float-quantized",
        [E4M3 | {"strategy": "block", "block_structure": [16, 24]}],
        fp8,
        ending="weight_scale",
    ),
    "compressed_fp8_tensor": compressed(
        "float-quantized", [E4M3 | {"strategy": "tensor"}], fp8, block=(WHOLE, WHOLE), ending="weight_scale"
    ),
    "compressed_nvfp4": compressed(
        "nvfp4-pack-quantized",
        [E2M1 | {"strategy": "tensor_group", "group_size": 16}],
        compressed_fp4,
        group=16,
    ),
    "compressed_mxfp4": compressed(
        "mxfp4-pack-quantized", [E2M1 | {"strategy": "group", "group_size": 32}], compressed_fp4, group=32
    ),
    "nf4_nested": method("bitsandbytes", bitsandbytes_4bit, nested=True),
    "fp4": method("bitsandbytes", bitsandbytes_4bit, kind="fp4", storage=torch.bfloat16),
    "llm_int8": ({"load_in_8bit": True}, bitsandbytes_8bit),
}


def quantize_model(source, scratch, form):
    """Two copies of a model with new projections: one in that format, and one with the plain weights."""
    config, write = FORMATS[form]
    torch.manual_seed(0)
    plain = read_weights(source)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj" if form == "mxfp4" else "_proj.weight")]:
        module, parameter = name.rsplit(".", 1)
        shape = stored.pop(name).shape
        parts, weight = (
            write(module, shape[2], shape[1], parameter) if form == "mxfp4" else write(module, *shape)
        )
        stored |= parts
        plain[name] = weight.contiguous()
    folders = (
        copy_with_config(source, scratch / "quantized", quantization_config=config),
        copy_with_config(source, scratch / "plain"),
    )
    for folder, tensors in zip(folders, (stored, plain), strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folders
