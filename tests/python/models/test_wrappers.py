"""A multimodal model loads as its language model, and whatever is saved of it keeps the rest untouched."""

import json
import shutil

import pytest
import reference
import torch
import transformers
from reference import Job
from runs import ONE_PROCESS, Layout, assert_generates_as, assert_same_bits, shoal, train
from safetensors.torch import save_file
from tiny_models import FAMILIES, copy_with_config, read_weights, tiny_model

PROMPTS = [[5, 9, 33, 2, 71]]
PROCESSOR = '{"image_processor_type": "PixtralImageProcessor", "patch_size": 2}'
# Towers hold more than weights, and are not always in the decoder's dtype.
EXTRAS = {
    "mtp.fc.weight": torch.linspace(-1, 1, 15).view(3, 5).half(),
    "vision_tower.position_ids": torch.arange(7),
    "vision_tower.input_max": torch.tensor(2.5),
}


def respelled(source, folder, root, head, **changes):
    """A copy of the model whose decoder and head have these prefixes, with EXTRAS and a processor."""
    copy_with_config(source, folder, **changes)
    weights = {
        name.replace("language_model.lm_head.", head).replace("language_model.model.", root): tensor
        for name, tensor in read_weights(source).items()
    }
    assert f"{root}norm.weight" in weights
    save_file(weights | EXTRAS, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def assert_keeps_the_rest(saved, model):
    def rest(folder):
        weights = read_weights(folder)
        return {name: weights[name].flatten() for name in weights if not is_decoders(name)}

    def is_decoders(name):
        return "language_model." in name or name.startswith(("lm_head.", "model."))

    assert read_weights(saved).keys() == read_weights(model).keys()
    assert len(rest(model)) > len(EXTRAS)
    assert_same_bits(rest(saved), rest(model))
    assert (saved / "preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize(
    ("root", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("model.", "lm_head."),
    ],
)
def test_every_prefix_loads_and_is_kept_by_an_export(tmp_path, root, head):
    source = tiny_model("mistral3")
    # The key is absent from Mistral Small 3.1, whose head is not tied all the same.
    model = respelled(source, tmp_path / "model", root, head, without=["tie_word_embeddings"])
    assert_generates_as(reference.load(source), model, PROMPTS)
    assert "does not use" not in shoal("export", model, tmp_path / "out", "--dtype", "bf16")
    assert_keeps_the_rest(tmp_path / "out", model)
    assert read_weights(tmp_path / "out")[head + "weight"].dtype == torch.bfloat16
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert not config["tie_word_embeddings"]
    assert "vocab_size" not in config


def test_a_resumed_run_and_its_checkpoints_open_as_the_multimodal_class(tmp_path):
    model = respelled(
        tiny_model("mistral3"), tmp_path / "model", "language_model.model.", "language_model.lm_head."
    )
    output = train(tmp_path, Job(model, steps=1), Layout(3, 2), "--save-every", 1).output
    train(tmp_path, Job(model, steps=2), ONE_PROCESS, "--resume", output=output)
    assert_keeps_the_rest(output, model)
    opened, report = transformers.AutoModelForImageTextToText.from_pretrained(
        output, output_loading_info=True
    )
    assert isinstance(opened, transformers.Mistral3ForConditionalGeneration)
    assert not report["missing_keys"]
    assert_generates_as(opened, output, PROMPTS)

    # A checkpoint needs no other folder, and Shoal knows the result as its own.
    original = shutil.move(model, tmp_path / "moved")
    shutil.move(output / "checkpoints" / "step-1", tmp_path / "step-1")
    shoal("export", tmp_path / "step-1", output, "--overwrite")
    assert_keeps_the_rest(output, original)


def test_peft_opens_an_adapter_of_a_tied_model_and_merging_keeps_the_rest(tmp_path):
    source = tiny_model("mistral3", **FAMILIES["ministral3"])
    model = respelled(source, tmp_path / "model", "language_model.model.", "", tie_word_embeddings=True)
    weights = read_weights(model)
    del weights["weight"]  # The head.
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert_generates_as(reference.load(model), model, PROMPTS)

    # The tower has a q_proj too, which the adapter must not name.
    flags = ["--lora-rank", 3, "--lora-targets", "q_proj"]
    adapter = train(tmp_path, Job(model, steps=3), ONE_PROCESS, *flags).output
    adapted = reference.load(model, adapter)
    assert reference.saved_weights(adapted).keys() == read_weights(adapter).keys()
    assert_generates_as(adapted, adapter, PROMPTS)
    shoal("export", adapter, tmp_path / "merged")
    assert_keeps_the_rest(tmp_path / "merged", model)
    assert_generates_as(adapted, tmp_path / "merged", PROMPTS)


@pytest.mark.parametrize(("family", "is_copied"), [("glm4_moe", True), ("qwen2", False)])
def test_a_layer_after_the_last_is_copied_where_it_is_mtp(tmp_path, family, is_copied):
    source = tiny_model(family)
    model = copy_with_config(source, tmp_path / "model", without=["layer_types"], num_hidden_layers=2)
    assert ("does not use" not in shoal("export", model, tmp_path / "out")) == is_copied
    weights = read_weights(source)
    assert any(".layers.2." in name for name in weights)
    kept = {name: weights[name] for name in weights if is_copied or ".layers.2." not in name}
    assert_same_bits(read_weights(tmp_path / "out"), kept)


def test_another_language_model_is_refused_by_name(tmp_path):
    model = copy_with_config(tiny_model("mistral3"), tmp_path / "model", text_config={"model_type": "opt"})
    message = shoal("export", model, tmp_path / "out", exit_code=2)
    assert '"text_config": "model_type" is "opt", but this family takes only mistral or ministral3' in message
