"""Quantized and pickled weight files read as the tensors that they stand for."""

import collections
import json
import os
import pickle
import subprocess
import zipfile

import pytest
import torch
from conftest import driver
from quantized_formats import FORMATS, INT4, compressed, compressed_integers, fp8
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def copy(folder):
    """The driver reads each tensor whole, in pieces and in pieces backwards, and requires the same bytes."""
    (folder / "copy").mkdir(exist_ok=True)
    words = [driver("hub_driver"), "copy", folder, folder / "copy", str(10**9)]
    return subprocess.run(words, capture_output=True, text=True, timeout=60)


def assert_reads_as(folder, expected):
    done = copy(folder)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(load_file(folder / "copy" / "model.safetensors"), expected, rtol=0, atol=0)


def refusal(folder):
    done = copy(folder)
    assert done.returncode == 2, done.stderr
    return done.stderr


def write_quantized(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_follows_its_formula(tmp_path, form):
    config, write = FORMATS[form]
    stored = {"head.weight": torch.randn(5, 3).half()}
    expected = dict(stored)
    # The second takes more than one thread's tile.
    for module, shape in {"small": (40, 96), "large": (232, 352)}.items():
        parts, expected[f"{module}.weight"] = write(module, *shape)
        stored |= parts
    assert_reads_as(write_quantized(tmp_path, config, stored), expected)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    blocks = torch.randint(256, (3, 22, 5, 16), dtype=torch.uint8)
    scales = torch.randint(1, 250, (3, 22, 5), dtype=torch.uint8)
    write_quantized(
        tmp_path, {"quant_method": "mxfp4"}, {"down_proj_blocks": blocks, "down_proj_scales": scales}
    )
    assert_reads_as(tmp_path, {"down_proj": convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)})


@pytest.mark.parametrize("grid", [(3, 2, 3), (3, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code_in_a_stack_is_read_as_transformers_reads_it(tmp_path, dtype, grid):
    codes = (torch.arange(3 * 16 * 15) % 256).byte().view(3, 16, 15)
    codes = (codes * codes.view(dtype).float().isfinite()).view(dtype)
    scales = torch.rand(grid)
    config = {"quant_method": "fp8", "weight_block_size": [8, 5]}
    write_quantized(tmp_path, config, {"down_proj": codes, "down_proj_scale_inv": scales})
    assert_reads_as(tmp_path, {"down_proj": Fp8Dequantize(None)._dequantize_one(codes, scales)})


@pytest.mark.parametrize("form", FORMATS)
def test_a_part_that_is_too_short_is_refused(tmp_path, form):
    config, write = FORMATS[form]
    parts, _ = write("m", 136, 160)
    # Such a part may give the matrix's shape, which only the model can check.
    decides = {"m.weight", "m.weight_packed", "m.g_idx", "m.qweight"}
    for name, part in parts.items():
        if part.ndim > 0 and name not in decides:
            assert "m." in refusal(write_quantized(tmp_path, config, parts | {name: part[:-1]})), name


@pytest.mark.parametrize(
    ("form", "changes", "complaint"),
    [
        ("fp8", {"quant_method": "hqq"}, '"quant_method" is "hqq"'),
        ("fp8", {"expert_dtype": "fp4"}, '"expert_dtype" is "fp4"'),
        ("fp8", {"weight_block_size": [16, 0]}, '"weight_block_size" is [16,0]'),
        ("fp8", {"weight_block_size": [24, 16]}, "has shape [3, 4], but the quantization calls for [2, 6]"),
        ("gptq4", {"bits": 5}, '"bits" is 5'),
        ("gptq4", {"bits": 8}, "m.qweight has shape [12, 40]"),
        ("gptq4", {"checkpoint_format": "marlin"}, '"checkpoint_format" is "marlin"'),
        ("gptq3", {"meta": {"quantizer": ["gptqmodel:main"]}}, "GPTQModel's version"),
        ("gptq_v2", {"desc_act": True}, "m.g_idx is missing"),
        ("awq", {"version": "gemv"}, '"version" is "gemv"'),
        ("awq", {"backend": "llm-awq"}, '"backend" is "llm-awq"'),
        ("compressed_int4", {"format": "marlin-24"}, '"format" is "marlin-24"'),
        ("compressed_int4", {"transform_config": {"config_groups": {}}}, '"transform_config"'),
        ("compressed_int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("compressed_int4", {"config_groups": None}, 'belongs to none of the "config_groups"'),
        (
            "compressed_int4",
            compressed("pack-quantized", [INT4, INT4 | {"group_size": 40}], compressed_integers)[0],
            'fits several of the "config_groups"',
        ),
        ("compressed_int4", FORMATS["compressed_int3_zeros"][0], "m.weight_zero_point is missing"),
    ],
)
def test_settings_that_do_not_apply_are_refused_by_name(tmp_path, form, changes, complaint):
    config, write = FORMATS[form]
    assert complaint in refusal(write_quantized(tmp_path, config | changes, write("m", 40, 96)[0]))


@pytest.mark.parametrize(
    ("form", "changes", "complaint"),
    [
        ("gptq4", {"m.g_idx": torch.full((96,), 2).int()}, "names the group 2, but there are 2"),
        ("gptq4", {"m.g_idx": torch.full((96,), -1).int()}, "names the group -1"),
        ("gptq4", {"m.weight": torch.zeros(40, 96)}, "stored in two forms"),
        ("gptq4", {"m.qzeros": torch.zeros(2, 5)}, "m.qzeros is in F32, and not in I32"),
        ("awq", {"mlp.act.scales": torch.ones(96)}, "scaled activation mlp.act"),
        ("compressed_int4", {"m.weight_shape": torch.tensor([2**40, 2**40])}, "cannot hold a matrix"),
        ("fp4", {"m.weight.absmax": torch.zeros(20).int()}, "m.weight.absmax is in I32"),
        ("nf4_nested", {"m.weight.nested_absmax": torch.zeros(3).int()}, "cannot be in I32"),
        ("llm_int8", {"m.weight_format": torch.tensor(2).byte()}, "tiled layout"),
        ("fp8", {"n.weight": fp8("n", 3, 3)[0]["n.weight"]}, "stores n.weight as F8_E4M3"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, form, changes, complaint):
    config, write = FORMATS[form]
    assert complaint in refusal(write_quantized(tmp_path, config, write("m", 40, 96)[0] | changes))


def shared_and_strided():
    values = torch.randn(37 * 41 * 43)
    cube, wide = values.view(37, 41, 43), torch.randn(7, 3001).bfloat16()
    return collections.OrderedDict(
        whole=cube,
        tied=cube,
        parameter=torch.nn.Parameter(torch.randn(5).half()),
        middle=values[11:5000],
        every_third=values[2::3],
        permuted=cube.permute(2, 0, 1),
        inner=cube[1:, 5:30:2, 7:9],
        transposed=wide.T,
        narrow=wide[:, 5:8],
        column=wide[:, 9],
        expanded=values[:19].expand(70, 19),
        scalar=values[77],
        empty=torch.zeros(0, 3).T,
    )


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_pickled_model_reads_as_torch_loads_it(tmp_path, is_zip, shards):
    tensors = shared_and_strided()
    files = {name: f"pytorch_model-{i % shards}.bin" for i, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(tensors, "pytorch_model.bin")
    else:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        own = type(tensors)((name, tensor) for name, tensor in tensors.items() if files[name] == file)
        torch.save(own, tmp_path / file, _use_new_zipfile_serialization=is_zip)
    assert_reads_as(tmp_path, dict(tensors))


@pytest.mark.parametrize("form", ["fp8", "gptq_act_order", "nf4_nested"])
def test_a_pickled_model_may_be_quantized(tmp_path, form):
    config, write = FORMATS[form]
    parts, plain = write("m", 40, 96)
    (write_quantized(tmp_path, config, parts) / "model.safetensors").unlink()
    transposed = {name: part.T.contiguous().T for name, part in parts.items() if part.ndim == 2}
    torch.save(parts | transposed, tmp_path / "pytorch_model.bin")
    assert_reads_as(tmp_path, {"m.weight": plain})


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_never_run_and_damage_is_named(tmp_path, is_zip):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "pytorch_model.bin"
    torch.save({"a": Command()}, file, _use_new_zipfile_serialization=is_zip)
    assert "[a] should be a tensor, not posix.mkdir" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.save({"a": torch.ones(99)}, file, _use_new_zipfile_serialization=is_zip)
    whole = file.read_bytes()
    for size in (0, 3, 30, 200, len(whole) - 1):
        file.write_bytes(whole[:size])
        assert "pytorch_model.bin" in refusal(tmp_path)
    for foreign in (pickle.dumps({}), b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(foreign)
        assert "git lfs pull" in refusal(tmp_path)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[2, 1::2], lambda x: x[2, 3]])
def test_a_tensor_that_leaves_its_storage_is_refused(tmp_path, view):
    torch.save({"a": view(torch.ones(3, 4))}, tmp_path / "whole.pt")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt") as whole,
        zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: -1 if name.endswith("data/0") else None])
    assert "[a] should be no larger than its data" in refusal(tmp_path)
