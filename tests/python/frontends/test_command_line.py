"""What a user sees of `shoal`: flags, messages, metrics, and the folder that a run leaves."""

import json
import os
import re
import shutil
import statistics
import subprocess

import pytest
import torch
import transformers
from conftest import ROOT, SHOAL, hub_model
from reference import Job
from runs import ONE_PROCESS, SHARDED, Run, shoal, train
from safetensors.torch import save_file
from tiny_models import MASKED, copy_with_config, ragged_rows, read_weights, tiny_model, write_rows

CHAT = ROOT / "examples" / "chat.jsonl"


def output_of(*arguments):
    return subprocess.run([SHOAL, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def tokenizer_folder():
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", patterns=["*.json"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stps", 3], "did you mean --steps"),
        (["--epochs", 2], "--steps"),
        (["--seq-len", "1.5"], "whole number"),
        (["--lora-alpha", 2], "--lora-rank"),
        (["--lora-rank", 2, "--lora-dropout", 1], "--lora-dropout"),
        (["--lora-rank", 2, "--lora-targets", "qproj"], "qproj"),
        (["--lora-rank", 2, "--lora-train-full", "lmhead"], "lmhead"),
        (["--zero_stage", 1], "--zero-stage"),  # Understood, and in conflict with the config.
        (["--eval-data", "no such file.jsonl"], "no such file.jsonl"),
        (["--train-on", "prompt"], "responses, last-response, all"),
        (["--eval-every", "epoch"], "--eval-split"),
        (["--save-every", "often"], '"epoch"'),
    ],
)
def test_a_bad_flag_is_named_once_and_nothing_is_written(tmp_path, flags, message):
    run = train(tmp_path, Job(tiny_model("llama_tied")), SHARDED, *flags, exit_code=2)
    assert run.stderr.count("error:") == 1 and message in run.stderr.split("error:")[1]
    assert not run.output.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"quantization_config": {"quant_method": "hqq"}},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": {"rope_type": "spiral"}},
        {"layer_types": ["chunked_attention"] * 2},
        {"hidden_size": "wide"},
        {"num_key_value_heads": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_unsupported_model_feature_is_refused_by_name(tmp_path, change):
    model = copy_with_config(tiny_model("llama_tied"), tmp_path / "model", **change)
    stderr = train(tmp_path, Job(model), ONE_PROCESS, exit_code=2).stderr
    assert next(iter(change)).replace("rope_scaling", "spiral") in stderr


def test_another_accelerator_is_refused_rather_than_ignored(tmp_path):
    env = {"DS_ACCELERATOR": "cuda"}
    assert "DS_ACCELERATOR" in train(tmp_path, Job(tiny_model("qwen2")), SHARDED, env=env, exit_code=2).stderr


@pytest.mark.parametrize("factor", [1, 2], ids=["equal", "different"])
def test_a_tied_model_that_stores_its_head_loads_as_in_transformers(tmp_path, factor):
    model = copy_with_config(tiny_model("llama_tied"), tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * factor
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    run = train(tmp_path, Job(model, steps=0), SHARDED)
    assert ("lm_head.weight" in run.weights) == (factor != 1)
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.output)
    assert torch.equal(exported.lm_head.weight, weights["lm_head.weight"])


def test_metrics_progress_and_monitors(tmp_path):
    job = Job(tiny_model("llama_tied"), steps=4)
    config = {"wall_clock_breakdown": True, "csv_monitor": {"enabled": True}, "steps_per_print": 2}
    run = train(tmp_path, job, SHARDED, config=config)
    assert run.column("tokens")[0] == sum(len(row["input_ids"]) for row in job.rows[:6])
    for line in run.metrics:
        assert line["peak_memory_bytes"] > 2**20
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        mean = statistics.mean(run.column("seconds")[: line["step"]])
        assert line["seconds_left"] == pytest.approx(mean * (4 - line["step"]))
        names = ("data", "forward", "backward", "communication", "optimizer")
        phases = [line[f"{name}_seconds"] for name in names]
        assert min(phases) > 0 and sum(phases) <= line["seconds"]
    printed = re.findall(r"^step (\d)/4  loss .* tokens/s  memory .*B  .* left$", run.stderr, re.MULTILINE)
    assert printed == ["1", "2", "4"]
    for name in ("loss", "lr", "grad_norm", "tokens_per_second", "seconds_left", "peak_memory_bytes"):
        (curve,) = run.output.rglob(f"*_{name}.csv")
        points = [line.split(",") for line in curve.read_text().splitlines()[1:]]
        assert [int(samples) for samples, _ in points] == [6, 12, 18, 24]
        assert [float(value) for _, value in points] == pytest.approx(run.column(name))


def test_epochs_and_a_step_with_no_supervised_token(tmp_path):
    rows = ragged_rows(5)
    rows[4]["labels"] = [MASKED] * len(rows[4]["input_ids"])
    data = write_rows(tmp_path / "rows with a space.jsonl", rows)
    flags = ["--data", data, "--ranks", 2, "--epochs", 2, "--no-shuffle", "--output", tmp_path / "my run"]
    run = Run(tmp_path / "my run", shoal("train", "--model", tiny_model("mistral"), *flags))
    assert run.column("skipped") == [False, False, True] * 2
    assert "none of its tokens is supervised" in run.stderr


def test_five_steps_that_are_not_finite_in_bf16_stop_the_run_with_advice(tmp_path):
    model = copy_with_config(tiny_model("llama_tied"), tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    weights["model.norm.weight"][3] = torch.inf
    save_file(weights, model / "model.safetensors")
    run = train(tmp_path, Job(model), SHARDED, "--dtype", "bf16", exit_code=1)
    assert run.column("skipped") == [True] * 5
    assert len(re.findall(r"skipping step .: the gradient of model\.\S+ is not finite", run.stderr)) == 5
    assert "learning rate" in run.stderr.split("error:")[1]


def test_tokenize_and_preview(tmp_path, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    messages = [{"role": "user", "content": "Où est le phare ?"}]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "A shoal of 12"}, {"messages": messages}])
    lines = output_of("tokenize", "--model", tokenizer_folder, "--prompts", prompts).splitlines()
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [json.loads(line) for line in lines] == [tokenizer.encode("A shoal of 12"), chat]

    answer = json.loads(CHAT.read_text().splitlines()[0])["messages"][-1]["content"]
    assert answer in output_of("preview", "--model", tokenizer_folder, "--data", CHAT, "--rows", 1)


def test_the_result_keeps_the_tokenizer_and_the_template_it_was_trained_with(tmp_path, tokenizer_folder):
    config = json.loads((tokenizer_folder / "config.json").read_text())
    model = tmp_path / "model"
    model.mkdir()
    small = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 8, "eos_token_id": 0}
    (model / "config.json").write_text(json.dumps(config | small))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).symlink_to(tokenizer_folder / name)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    (tmp_path / "plain.jinja").write_text(template)
    flags = ["--model", model, "--data", CHAT, "--steps", 1, "--output", tmp_path / "out"]
    assert "--random-init" in shoal("train", *flags, exit_code=2)
    flags += ["--random-init", "--chat-template", tmp_path / "plain.jinja", "--save-every", 1]
    shoal("train", *flags)
    assert "train_on has changed" in shoal("train", *flags, "--resume", "--train-on", "all")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 2]
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("env", "spins"), [({}, 3000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_idle_threads_spin_briefly_unless_the_user_chooses(monkeypatch, env, spins):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shoal("--version", env=env | {"OMP_DISPLAY_ENV": "verbose"})


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_program_with_extra_privileges_still_reads_its_environment(tmp_path):
    program = shutil.copy(SHOAL, tmp_path)
    os.chown(program, -1, os.getegid() + 1)
    os.chmod(program, 0o2755)
    env = os.environ | {"OMP_DISPLAY_ENV": "verbose", "GOMP_SPINCOUNT": "77"}
    shown = subprocess.run([program, "--version"], env=env, capture_output=True, text=True, check=True)
    assert "GOMP_SPINCOUNT = '77'" in shown.stderr
