"""A quantized or pickled model trains, generates and exports as the plain one does."""

import json

import pytest
import reference
import torch
from quantized_formats import FORMATS, quantize_model
from reference import Job
from runs import (
    ONE_PROCESS,
    Layout,
    assert_generates_as,
    assert_identical,
    assert_same_bits,
    cases,
    shoal,
    train,
)
from tiny_models import copy_with_config, read_weights, sizes, tiny_adapter, tiny_model

from bench.generation import generate

PROMPTS = [[5, 9, 33, 2, 71]]


def llama():
    return tiny_model("llama_tied", **sizes(96, 6, 3, 160))


@pytest.mark.parametrize("form", cases(FORMATS, usual=["mxfp4"]))
def test_a_quantized_model_trains_as_the_plain_one(tmp_path, form):
    source = tiny_model("gpt_oss", **sizes(64, 6, 2, 96), num_local_experts=3) if form == "mxfp4" else llama()
    quantized, plain = (
        train(tmp_path, Job(model, steps=2), Layout(3, 3, tensor=3))
        for model in quantize_model(source, tmp_path, form)
    )
    assert read_weights(tmp_path / "quantized").keys() != plain.weights.keys()
    assert_identical(quantized, plain)
    assert "does not use" not in quantized.stderr
    assert (quantized.output / "config.json").read_text() == (plain.output / "config.json").read_text()


def test_a_quantized_model_generates_plans_and_exports_as_the_plain_one(tmp_path):
    quantized, plain = quantize_model(llama(), tmp_path, "gptq_act_order")
    for flags in [(), ("--quantize", "int4", "--tensor-parallel", 2)]:
        assert generate(quantized, PROMPTS, 5, *flags).replies == generate(plain, PROMPTS, 5, *flags).replies
    shoal("plan", "--model", quantized)

    # The config's dtype is the default, and not the fp32 in which the weights are decoded.
    shoal("export", copy_with_config(quantized, tmp_path / "half", dtype="float16"), tmp_path / "out")
    halves = {name: weight.half() for name, weight in read_weights(plain).items()}
    assert_same_bits(read_weights(tmp_path / "out"), halves)
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_an_adapter_knows_a_quantized_base_by_its_values(tmp_path):
    quantized, plain = quantize_model(llama(), tmp_path, "compressed_int4")
    adapter = train(tmp_path, Job(quantized, steps=2), ONE_PROCESS, "--lora-rank", 3).output
    oracle = reference.load(plain, adapter)
    assert_generates_as(oracle, adapter, PROMPTS)
    shoal("export", adapter, tmp_path / "merged", "--base", plain)
    assert "are different" in shoal("export", adapter, tmp_path / "other", "--base", llama(), exit_code=2)


def test_a_quantized_tower_is_exported_in_the_models_dtype(tmp_path):
    quantized, plain = quantize_model(tiny_model("mistral3", torch.bfloat16), tmp_path, "fp8_tensor")
    assert any(name.startswith("vision") and name.endswith("_inv") for name in read_weights(quantized))
    shoal("export", quantized, tmp_path / "out")
    rounded = {name: weight.bfloat16() for name, weight in read_weights(plain).items()}
    assert_same_bits(read_weights(tmp_path / "out"), rounded)


def pickled(source, folder, name, tensors):
    folder.mkdir()
    for file in source.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    torch.save(tensors, folder / name)
    return folder


def test_gpt_neoxs_stale_buffers_are_dropped(tmp_path):
    source = tiny_model("gpt_neox")
    buffers = {
        "gpt_neox.layers.1.attention.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "gpt_neox.layers.1.attention.masked_bias": torch.tensor(-1e9),
        "gpt_neox.layers.1.attention.rotary_emb.inv_freq": torch.ones(3),
    }
    model = pickled(source, tmp_path / "model", "pytorch_model.bin", read_weights(source) | buffers)
    assert "warning" not in shoal("export", model, tmp_path / "out")
    assert_same_bits(read_weights(tmp_path / "out"), read_weights(source))


def test_a_pickled_model_and_adapter_load(tmp_path):
    source = tiny_model("llama_tied")
    adapter = tiny_adapter(source)
    tensors = reference.load(source).state_dict()  # The head shares the embedding's storage.
    model = pickled(source, tmp_path / "model", "pytorch_model.bin", tensors)
    assert "warning" not in shoal("export", model, tmp_path / "out")
    assert_same_bits(read_weights(tmp_path / "out"), read_weights(source))
    old = pickled(adapter, tmp_path / "adapter", "adapter_model.bin", read_weights(adapter))
    assert_generates_as(reference.load(source, adapter), old, PROMPTS, "--base", model)
