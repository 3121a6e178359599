"""Scripts that were written for DeepSpeed or MII. Each holds many comparisons: ranks are slow to start."""

import json
import os
import sys

import pytest
import torch
from conftest import ROOT
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from user_jobs import SCRIPTS, assert_ran, compat_folder, launch, model_with_tokenizer, run_job, succeed

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "cases",
    [
        "trainer:3 trainer:2:lora trainer:3:auto sft:2 dpo:3 generate:3",
        pytest.param(
            "trainer:2 trainer:3:lora trainer:2:auto trainer:3:auto:lora trainer:3:recompute "
            "trainer:3:offload trainer:3:auto:bf16 trainer:2:autotp sft:3 sft:3:lora dpo:2 dpo:3:lora grpo:3",
            marks=exhaustive,
        ),
    ],
    ids=["each_once", "the_rest"],
)
def test_trainers_match_runs_without_deepspeed(tmp_path, cases):
    model = model_with_tokenizer("llama_tied")
    assert_ran(launch(tmp_path, 2, "trainers.py", model, *cases.split()), cases.split())


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=exhaustive)])
def test_a_plain_loop_under_accelerate_launch(tmp_path, stage):
    flags = ["--use_deepspeed", "--num_processes=2", f"--zero_stage={stage}", "--zero3_init_flag=false"]
    flags += ["--gradient_accumulation_steps=2", "--gradient_clipping=0.5", "--zero3_save_16bit_model=true"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch"]
    assert_ran(run_job(tmp_path, *launcher, *flags, SCRIPTS / "accelerate_loop.py"), [f"stage {stage}"])


LIVE_MODELS = {
    "llama": lambda: tiny_model("llama_biased", pad_token_id=70),
    "qwen2": lambda: tiny_model("qwen2"),
    "qwen3": lambda: tiny_model("qwen3"),
    # transformers' grouped products need widths of whole 16 bytes.
    "mixtral": lambda: tiny_model("mixtral", output_router_logits=False, intermediate_size=56),
    "phi3": lambda: tiny_model("phi3"),
    "gpt2": lambda: tiny_model("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "gemma3": lambda: tiny_model("gemma3_text"),
    "gemma4": lambda: tiny_model("gemma4_text"),
    "qwen3_5": lambda: tiny_model("qwen3_5_text"),
    "qwen3_next": lambda: tiny_model(
        "qwen3_next", output_router_logits=False, hidden_size=48, moe_intermediate_size=24
    ),
    "deepseek_v3": lambda: tiny_model("deepseek_v3", moe_intermediate_size=24),
}


@pytest.mark.parametrize(
    ("ranks", "size", "names"),
    [
        (2, 2, "llama qwen2 qwen3"),
        pytest.param(3, 3, "llama qwen2 qwen3 mixtral phi3 gpt2", marks=exhaustive),
        pytest.param(4, 2, "llama qwen3", marks=exhaustive),
        pytest.param(2, 2, "llama gemma3 gemma4 qwen3_5 qwen3_next deepseek_v3", marks=exhaustive),
    ],
)
def test_live_models_match_unsharded_runs(tmp_path, ranks, size, names):
    folders = [str(LIVE_MODELS[name]()) for name in names.split()]
    assert_ran(launch(tmp_path, ranks, "autotp.py", size, *folders), folders)


def greedy_text(folder, prompt, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(ids, do_sample=False, max_new_tokens=count, eos_token_id=None)[0].tolist()
    start, whole = (tokenizer.backend_tokenizer.decode(one, False) for one in (ids[0].tolist(), tokens))
    return {
        "generated_text": whole[len(start) :],
        "prompt_length": ids.shape[1],
        "generated_length": count,
        "finish_reason": "length",
    }


@pytest.mark.parametrize("ranks", [3, pytest.param(8, marks=exhaustive)])
def test_a_pipeline_on_several_ranks_matches_transformers(tmp_path, ranks):
    model = model_with_tokenizer("qwen3", num_attention_heads=8, max_position_embeddings=256)
    expected = {prompt: greedy_text(model, prompt, 9) for prompt in ("DeepSpeed is", "A shoal of fish, é")}
    assert_ran(launch(tmp_path, ranks, "mii_pipeline.py", model, json.dumps(expected)), ["pipeline"])


def test_a_lone_pipeline_and_a_deployment_match_transformers(tmp_path):
    model = model_with_tokenizer("qwen3", num_attention_heads=8, max_position_embeddings=256)
    expected = {prompt: greedy_text(model, prompt, 9) for prompt in ("DeepSpeed is", "A shoal of fish, é")}
    output = run_job(
        tmp_path, sys.executable, SCRIPTS / "mii_pipeline.py", model, json.dumps(expected), "serve"
    )
    assert_ran(output, ["pipeline", "deployment"])


def test_the_commands_of_the_deepspeed_distribution(tmp_path):
    variables = os.environ | {"PYTHONPATH": f"{compat_folder()}:{ROOT / 'python'}"}
    variables.pop("SHOAL_PYTHON", None)
    commands = compat_folder() / "bin"
    assert "is Shoal" in succeed(commands / "ds_report", env=variables)
    (tmp_path / "job.py").write_text("import sys; sys.stdout.write(f'{sys.prefix} {sys.argv[1]}\\n')")
    output = succeed(commands / "deepspeed", "--num_gpus=2", tmp_path / "job.py", env=variables)
    assert sorted(output.splitlines()) == [f"{sys.prefix} --local_rank={rank}" for rank in (0, 1)]
