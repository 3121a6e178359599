"""Adapters with the options of PEFT's LoraConfig train as PEFT trains them, and PEFT opens the results."""

import json
import random
import shutil
from dataclasses import replace

import peft
import pytest
import reference
import tokenizers
import torch
import transformers
from reference import MUON, Job
from runs import (
    EVERY_STAGE,
    ON_A_DEVICE,
    ONE_PROCESS,
    SHARDED,
    Layout,
    assert_generates_as,
    assert_identical,
    assert_matches,
    assert_same_bits,
    cases,
    shoal,
    train,
)
from safetensors.torch import save_file
from servers import NAME, serving
from tiny_models import VOCABULARY, ragged_rows, read_weights, tiny_adapter, tiny_model

from bench.generation import generate

# The warnings about tied and transposed layers are expected, but not one about a tensor that PEFT lacks.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*missing adapter keys")

PROMPTS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (3, 41)]
EVAL_ROWS = ragged_rows(3, seed=1)
SPLIT = Layout(3, 2, tensor=2)
LAYOUTS = [ONE_PROCESS, *EVERY_STAGE, SPLIT, Layout(1, 3, accumulate=True, tensor=3)]
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]

# Each case has as many options as go together.
SETTINGS = {
    "dora": (
        "llama_biased",
        {
            "target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"],
            "exclude_modules": r".*\.1\.mlp\.up_proj",
            "use_dora": True,
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2, r"^model\.layers\.0\.mlp\.down_proj": 9},
            "alpha_pattern": {"o_proj": 20},
            "bias": "all",
            "modules_to_save": ["input_layernorm"],
        },
    ),
    "tokens_and_biases": (
        "qwen2",
        {
            "target_modules": ["v_proj", "down_proj", "lm_head"],
            "layers_to_transform": [0, 2],
            "lora_bias": True,
            "bias": "lora_only",
            "trainable_token_indices": list(range(0, VOCABULARY, 8)),
        },
    ),
    "tied_tokens": ("llama_tied", {"trainable_token_indices": list(range(0, VOCABULARY, 8))}),
    "untied_tables": ("llama_tied", {"target_modules": r".*(k_proj|embed_tokens|lm_head)"}),
    "transposed_dora": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
    "experts": ("qwen2_moe", {"target_modules": "all-linear", "use_rslora": True}),
    "mixtral": ("mixtral", {"target_modules": ["gate", "w2"]}),
    "router_in_full": (
        "glm4_moe",
        {"target_modules": ["k_proj", "down_proj"], "modules_to_save": ["gate"]},
    ),
    "wrapped": (
        "mistral3",
        {"target_modules": r"model\.language_model\..*[qo]_proj|lm_head", "use_dora": True},
    ),
    "transposed_stacks": (
        "gpt_oss",
        {"target_modules": ["o_proj"], "target_parameters": [*STACKS, "router.weight"], "bias": "lora_only"},
    ),
    "scaled_tables": (
        "gemma4_text",
        {
            "target_modules": r".*(proj|projection|gate|embed_tokens_per_layer)",
            "trainable_token_indices": list(range(0, VOCABULARY, 8)),
        },
    ),
    "router_module": (
        "gemma4",
        {"target_modules": r"model\.language_model\..*(proj|embed_tokens)", "target_parameters": STACKS},
    ),
    "latent_dora": (
        "deepseek_v3",
        {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"], "use_dora": True},
    ),
    "renamed_head": (
        "gpt_neox",
        {"target_modules": ["query_key_value", "embed_in", "lm_head"], "use_dora": True},
    ),
    "stacked_experts": (
        "granitemoe",
        {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "router.weight", "o_proj.weight"]},
    ),
}


def job_of(name, **changes):
    family, options = SETTINGS[name]
    model = tiny_model(family)
    return replace(Job(model, steps=4, adapter=tiny_adapter(model, **options)), **changes)


def write_config(scratch, **options):
    path = scratch / "lora.json"
    path.write_text(json.dumps({"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options))
    return path


def loss_of(model):
    with torch.no_grad():
        return reference.mean_loss(model, EVAL_ROWS).item()


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(
        [(name, layout) for name in SETTINGS for layout in LAYOUTS],
        [("dora", SPLIT), ("tokens_and_biases", SPLIT), ("tied_tokens", Layout(3, 3))],
    ),
    ids=lambda value: f"{value}-tensor{value.tensor}" if isinstance(value, Layout) else value,
)
def test_a_saved_adapter_goes_on_training_as_in_peft(tmp_path, name, layout):
    job = job_of(name)
    run = train(tmp_path, job, layout, *["--activation-checkpointing"] * layout.accumulate)
    assert_matches(run, reference.train(job))
    assert_generates_as(
        reference.load(job.model, run.output), run.output, PROMPTS, "--tensor-parallel", layout.tensor
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [name for name, (_, options) in SETTINGS.items() if "lora_bias" not in options]
)
def test_the_export_computes_as_the_adapter(tmp_path, name):
    job = job_of(name)
    shoal("export", job.adapter, tmp_path)
    expected = loss_of(reference.load(job.model, job.adapter))
    assert loss_of(reference.load(tmp_path)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "experts"])
def test_muon_and_offload_take_the_adapters_tensors(tmp_path, name):
    job = job_of(name, optimizer=MUON)
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    assert_matches(train(tmp_path, job, SHARDED, offload=offload), reference.train(job))


@pytest.mark.parametrize("name", cases(SETTINGS, ["dora", "experts"]))
def test_a_new_adapter_starts_as_the_base_and_resumes_exactly(tmp_path, name):
    family, options = SETTINGS[name]
    job = Job(tiny_model(family), steps=3)
    flags = ["--lora-config", write_config(tmp_path, **options)]
    start = train(tmp_path, replace(job, steps=0), ONE_PROCESS, *flags).output
    assert loss_of(reference.load(job.model, start)) == pytest.approx(
        loss_of(reference.load(job.model)), rel=1e-5
    )
    shapes = [
        {key: tensor.shape for key, tensor in read_weights(folder).items()}
        for folder in (start, job_of(name).adapter)
    ]
    assert shapes[0] == shapes[1]

    run = train(tmp_path, job, SPLIT, *flags)
    assert_matches(run, reference.train(replace(job, adapter=start)))
    first = train(tmp_path, replace(job, steps=2), SPLIT, *flags, "--save-every", 2)
    assert_identical(train(tmp_path, job, SPLIT, *flags, "--resume", output=first.output), run)


def test_the_flags_give_dora_on_every_layer_with_dropout(tmp_path):
    job = Job(tiny_model("llama_biased"), steps=3, noisy=True)
    flags = ["--lora-rank", 3, "--lora-dora", "--lora-rslora", "--lora-dropout", 0.3]
    flags += ["--lora-targets", "all-linear,embed_tokens,lm_head"]
    start = train(tmp_path, replace(job, steps=0), ONE_PROCESS, *flags).output
    config = peft.LoraConfig.from_pretrained(start)
    assert (config.use_dora, config.use_rslora, config.lora_dropout) == (True, True, 0.3)
    assert {name.split(".")[-1] for name in config.target_modules} == {
        *PROJECTIONS,
        "embed_tokens",
        "lm_head",
    }
    assert_matches(train(tmp_path, job, SPLIT, *flags), reference.train(replace(job, adapter=start)))


def test_a_tied_head_shares_the_embeddings_factors(tmp_path):
    model = tiny_model("llama_tied")
    adapter = tiny_adapter(model, target_modules=["k_proj", "embed_tokens"], ensure_weight_tying=True)
    job = Job(model, adapter=adapter, steps=2, eval_rows=EVAL_ROWS)
    run = train(tmp_path, job, SPLIT)

    # PEFT has two parameters in the memory of each factor, and the sum of their gradients is the factor's.
    expected = reference.load(model, adapter)
    reference.mean_loss(expected, job.rows[: job.batch]).backward()
    table, head = expected.get_input_embeddings(), expected.get_output_embeddings()
    for factor, twin in [(table.lora_embedding_A, head.lora_B), (table.lora_embedding_B, head.lora_A)]:
        factor["default"].grad += twin["default"].weight.grad.T
        twin["default"].weight.grad.zero_()
    assert run.column("grad_norm")[0] == pytest.approx(reference.clip(expected, 0), rel=1e-4)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss_of(reference.load(model, run.output)), rel=1e-5)
    assert_generates_as(reference.load(model, run.output), run.output, PROMPTS)


ALL_TOWERS = {
    "mistral3": {
        "target_modules": ["q_proj", "down_proj", "patch_conv"],
        "use_dora": True,
        "rank_pattern": {"attention.q_proj": 2},
        "modules_to_save": ["multi_modal_projector"],
    },
    "gemma3": {"target_modules": ["q_proj", "fc1"], "bias": "lora_only"},
    "qwen3_5": {"use_rslora": True},
}


@pytest.mark.parametrize("family", cases(ALL_TOWERS, ["mistral3"]))
def test_an_adapters_other_towers_outlast_training_and_are_merged(tmp_path, family):
    model = tiny_model(family)
    job = Job(model, adapter=tiny_adapter(model, **ALL_TOWERS[family]), steps=2)
    output = train(tmp_path, replace(job, steps=1), Layout(3, 2), "--save-every", 1).output
    run = train(tmp_path, job, ONE_PROCESS, "--resume", "--save-every", 1, "--keep-last", 1, output=output)
    towers = {name: tensor for name, tensor in read_weights(job.adapter).items() if "language" not in name}
    assert towers
    adapted = reference.load(model, output)
    for weights in (run.weights, reference.saved_weights(adapted)):
        assert_same_bits({name: weights[name] for name in weights if "language" not in name}, towers)

    shoal("export", output, tmp_path / "merged")
    merged = reference.load(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


def edited_adapter(original, folder, edit):
    shutil.copytree(original, folder)
    save_file(
        dict(edit(*item) for item in read_weights(original).items()), folder / "adapter_model.safetensors"
    )
    return folder


def test_an_adapter_keeps_the_prefixes_of_transformers_4(tmp_path):
    def rename(name, tensor):
        name = name.replace("model.language_model.", "language_model.model.")
        return name.replace("model.model.vision_tower.", "model.vision_tower."), tensor

    model = tiny_model("mistral3")
    original = tiny_adapter(model, **ALL_TOWERS["mistral3"])
    adapter = edited_adapter(original, tmp_path / "adapter", rename)
    run = train(tmp_path, Job(model, adapter=adapter, steps=0), ONE_PROCESS)
    assert_same_bits(run.weights, read_weights(adapter))
    shoal("export", run.output, tmp_path / "merged")
    expected = reference.load(model, original).merge_and_unload()
    torch.testing.assert_close(reference.load(tmp_path / "merged").state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda name, tensor: (name.replace("patch_conv", "other"), tensor), "the base model has no"),
        (lambda name, tensor: (name.replace("lora_A.weight", "lora_embedding_A"), tensor), "only linear"),
        (lambda name, tensor: (name, tensor[:-1]), "do not fit"),
    ],
)
def test_a_tower_that_cannot_be_merged_stops_the_export(tmp_path, edit, complaint):
    original = tiny_adapter(tiny_model("mistral3"), **ALL_TOWERS["mistral3"])
    adapter = edited_adapter(
        original, tmp_path / "adapter", lambda *item: edit(*item) if "patch_conv" in item[0] else item
    )
    assert complaint in shoal("export", adapter, tmp_path / "merged", exit_code=2)


@pytest.mark.exhaustive
def test_an_adapter_may_have_factors_for_the_keys_that_gemma_4_shares(tmp_path):
    model = tiny_model("gemma4_text")
    original = tiny_adapter(model, target_modules=["k_proj"])
    adapter, tensors = shutil.copytree(original, tmp_path / "adapter"), read_weights(original)
    # The first releases of transformers with Gemma 4 built k_proj in the last layers too, and never ran it.
    last = f".layers.{transformers.AutoConfig.from_pretrained(model).num_hidden_layers - 1}."
    unread = {name.replace(".layers.0.", last): tensors[name].clone() for name in tensors if ".0." in name}
    assert unread and not unread.keys() & tensors.keys()
    save_file(tensors | unread, adapter / "adapter_model.safetensors")
    assert_generates_as(reference.load(model, original), adapter, PROMPTS)


def test_an_adapter_for_other_towers_alone_is_not_trained(tmp_path):
    model = tiny_model("mistral3")
    job = Job(model, adapter=tiny_adapter(model, target_modules=["patch_conv"]))
    assert "nothing to train" in train(tmp_path, job, ONE_PROCESS, exit_code=2).stderr


@pytest.mark.parametrize(
    "family", cases(["qwen3_5", "qwen3_5_moe", "mistral3", "gemma3", "gemma4"], ["qwen3_5"])
)
def test_pefts_auto_class_opens_a_new_adapter_of_a_multimodal_model(tmp_path, family):
    # The towers have modules that are called "norm" too.
    flags = ["--lora-rank", 3, "--lora-train-full", "norm,embed_tokens"]
    run = train(tmp_path, Job(tiny_model(family), steps=2), ONE_PROCESS, *flags)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.output, experts_implementation="eager")
    assert_generates_as(adapted, run.output, PROMPTS)
    if family.startswith("qwen3_5"):
        with pytest.raises(ValueError, match="not found in the base model"):
            transformers.AutoModelForCausalLM.from_pretrained(run.output)


@pytest.mark.exhaustive
def test_an_adapter_may_name_the_head_as_transformers_4_did(tmp_path):
    job = job_of("renamed_head")
    adapter = edited_adapter(
        job.adapter, tmp_path / "adapter", lambda name, tensor: (name.replace("lm_head", "embed_out"), tensor)
    )
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace("lm_head", "embed_out"))
    assert_generates_as(reference.load(job.model, job.adapter), adapter, PROMPTS)


@pytest.mark.exhaustive
def test_an_adapter_for_the_text_only_class_keeps_its_prefix(tmp_path):
    model = tiny_model("qwen3_5")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
        tmp_path / "start"
    )
    run = train(tmp_path, Job(model, adapter=tmp_path / "start", steps=2), ONE_PROCESS)
    assert not any("language_model" in name for name in run.weights)
    trained = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model), run.output
    )
    assert_generates_as(trained, run.output, PROMPTS)


def test_a_pickled_model_in_an_adapters_folder_is_its_base(tmp_path):
    model = tiny_model("llama_biased")
    adapter = shutil.copytree(job_of("dora").adapter, tmp_path / "adapter")
    shutil.copy(model / "config.json", adapter)
    weights = read_weights(model)
    weights["model.norm.weight"] *= 2
    torch.save(weights, adapter / "pytorch_model.bin")
    shoal("export", adapter, tmp_path / "merged")
    assert torch.equal(read_weights(tmp_path / "merged")["model.norm.weight"], weights["model.norm.weight"])


def test_adapted_experts_generate_the_same_bits_in_any_batch(tmp_path):
    job = Job(tiny_model("qwen3_moe"), steps=2)
    flags = ["--lora-rank", 3, "--lora-target-parameters", ",".join([*STACKS, "gate.weight"])]
    adapter = train(tmp_path, job, ONE_PROCESS, *flags).output
    assert_generates_as(reference.load(job.model, adapter), adapter, PROMPTS)
    together = generate(adapter, PROMPTS, 5).replies
    assert generate(adapter, PROMPTS, 5, "--max-batch-tokens", 7).replies == together


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "experts"])
def test_the_server_answers_as_peft(tmp_path, name):
    job = job_of(name)
    adapter = shutil.copytree(job.adapter, tmp_path / "adapter")
    words = tokenizers.models.BPE({chr(0x4E00 + token): token for token in range(VOCABULARY)}, [])
    tokenizers.Tokenizer(words).save(str(adapter / "tokenizer.json"))
    with serving(adapter) as server:
        options = {"max_tokens": 5, "temperature": 0, "logprobs": 0}
        choices = server.client.completions.create(model=NAME, prompt=PROMPTS, **options).choices
    oracle = reference.load(job.model, adapter)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        ids = list(prompt)
        for logprob in choice.logprobs.token_logprobs:
            best = oracle(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
            assert logprob == pytest.approx(best.values.item(), abs=1e-4)
            ids.append(best.indices.item())
        assert len(ids) > len(prompt)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "tokens_and_biases", "experts"])
def test_a_device_apart_from_the_host(tmp_path, monkeypatch, name):
    for variable, value in ON_A_DEVICE.items():
        monkeypatch.setenv(variable, value)
    job = job_of(name)
    run = train(tmp_path, job, SPLIT)
    assert_matches(run, reference.train(job))
    assert_generates_as(reference.load(job.model, run.output), run.output, PROMPTS, "--tensor-parallel", 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "tokens_and_biases", "experts"])
def test_bf16_stays_near_fp32(tmp_path, name):
    job = job_of(name)
    run, expected = train(tmp_path, job, SPLIT, config={"bf16": {"enabled": True}}), reference.train(job)
    assert run.column("loss") == pytest.approx(expected.losses, rel=2e-2)
    assert run.column("grad_norm") == pytest.approx(expected.grad_norms, rel=0.15)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama_tied", {"use_doras": True}, "use_doras"),
        ("llama_tied", {"init_lora_weights": "eva"}, "init_lora_weights"),
        ("llama_tied", {"task_type": "SEQ_CLS"}, "task_type"),
        ("llama_tied", {"bias": "some"}, '"bias"'),
        ("llama_tied", {"layers_to_transform": 0}, "layers_to_transform"),
        ("llama_tied", {"target_modules": ["qproj"]}, "target_modules"),
        ("llama_tied", {"target_parameters": ["norm.weight"]}, "norm.weight"),
        ("llama_tied", {"target_modules": ["embed_tokens"], "lora_bias": True}, "lora_bias"),
        (
            "llama_tied",
            {"target_modules": ["lm_head"], "use_dora": True, "ensure_weight_tying": True},
            "DoRA",
        ),
        ("llama_tied", {"trainable_token_indices": [3, 3]}, "twice"),
        ("llama_tied", {"trainable_token_indices": {"wte": [3]}}, "wte"),
        ("mixtral", {"target_modules": ["w1"]}, "both or neither"),
        ("mixtral", {"lora_dropout": 0.1}, "lora_dropout"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused_by_name(tmp_path, family, options, named):
    flags = ["--lora-config", write_config(tmp_path, **options)]
    assert named in train(tmp_path, Job(tiny_model(family)), ONE_PROCESS, *flags, exit_code=2).stderr
