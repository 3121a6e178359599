"""Installs the C++ library, builds the examples with find_package, and checks what they compute."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
import transformers
from conftest import BUILD, ROOT
from safetensors.torch import load_file
from user_jobs import model_with_tokenizer, succeed

ADAMW = {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}
ROWS, STEPS, WARMUP, CLIP = 6, 5, 3, 0.7


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved, with the examples built into it."""
    folder = tmp_path_factory.mktemp("library")
    succeed("cmake", "--install", BUILD, "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "moved")
    cache = (BUILD / "CMakeCache.txt").read_text()
    same = [f"-D{line}" for line in re.findall(r"^CMAKE_CXX_(?:COMPILER|FLAGS):.*", cache, re.MULTILINE)]
    if "LD_PRELOAD" in os.environ and "-fsanitize=address" in cache:  # ./run test-asan
        same.append("-DCMAKE_EXE_LINKER_FLAGS=-shared-libsan")
    source = shutil.copytree(ROOT / "examples" / "cpp", folder / "source")
    succeed("cmake", "-S", source, "-B", prefix / "examples", f"-DCMAKE_PREFIX_PATH={prefix}", *same)
    succeed("cmake", "--build", prefix / "examples")
    return prefix


def command(prefix, ranks, example, *arguments):
    launcher = [prefix / "bin" / "shoal", "launch", "--num_gpus", ranks, "--no_python", "--no_local_rank"]
    return [*(launcher if ranks > 1 else []), prefix / "examples" / example, *arguments]


def plain_training():
    """zero.cpp's job in one process. Returns each step's loss and gradient norm, and the weights."""
    torch.manual_seed(0)
    weights = {"input": torch.randn(37, 1), "output": torch.randn(1, 37) / 37**0.5}
    for block in range(3):
        weights |= {
            f"blocks.{block}.weight": torch.randn(37, 37) / 37**0.5,
            f"blocks.{block}.bias": torch.zeros(37),
        }
    optimizer = torch.optim.AdamW([weight.requires_grad_() for weight in weights.values()], **ADAMW)
    steps = []
    for step in range(STEPS):
        x = torch.arange(step * ROWS, (step + 1) * ROWS).sin().unsqueeze(1)
        hidden = x @ weights["input"].T
        for block in range(3):
            hidden = (
                hidden
                + (hidden @ weights[f"blocks.{block}.weight"].T + weights[f"blocks.{block}.bias"]).tanh()
            )
        loss = (hidden @ weights["output"].T - (3 * x).cos()).square().mean()
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), CLIP).item()])
        # As in DeepSpeed, the scheduler's count lags a step behind.
        optimizer.param_groups[0]["lr"] = ADAMW["lr"] * (0.5 + 0.5 * min(1, max(0, step - 1) / WARMUP))
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(steps), weights


def write_config(folder, stage, **changes):
    warmup = {"warmup_min_lr": ADAMW["lr"] / 2, "warmup_max_lr": ADAMW["lr"], "warmup_num_steps": WARMUP}
    config = {
        "train_batch_size": ROWS,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "scheduler": {"type": "WarmupLR", "params": warmup | {"warmup_type": "linear"}},
        "zero_optimization": {"stage": stage},
    }
    (folder / "ds.json").write_text(json.dumps(config | changes))
    return folder / "ds.json"


def check_zero_against_torch(prefix, folder, layouts):
    """Stops after two steps, and resumes under the second layout."""
    printed = ""
    for (ranks, stage), steps in zip(layouts, (2, STEPS), strict=True):
        printed += succeed(
            *command(prefix, ranks, "zero", write_config(folder, stage), steps, folder / "saved")
        )
    seen = [list(map(float, pair)) for pair in re.findall(r"loss (\S+), gradient norm (\S+)", printed)]
    expected, weights = plain_training()
    torch.testing.assert_close(torch.tensor(seen), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(load_file(folder / "saved" / "model.safetensors"), weights, rtol=0, atol=1e-5)


def check_generation_against_transformers(prefix, folder):
    model = shutil.copytree(model_with_tokenizer(), folder / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} = ")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    questions, expected = ["one and two", "é</s>"], ""  # The end token's spelling stays text.
    for question in questions:
        ids = tokenizer.encode(
            f"{question} = ", add_special_tokens=False, split_special_tokens=True, return_tensors="pt"
        )
        reply = reference.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :].tolist()
        expected += (
            tokenizer.decode([i for i in reply if i != reference.generation_config.eos_token_id]) + "\n"
        )
    for ranks in (1, 2):
        words = map(str, command(prefix, ranks, "generate", model, *questions))
        assert subprocess.check_output(list(words)).decode() == expected


# One test, so that the examples are built once however the tests are dealt to processes.
def test_the_examples_work_against_an_installation(prefix, tmp_path_factory):
    headers = {path.name for path in (prefix / "include" / "shoal").iterdir()}
    assert headers == {"error.h", "generator.h", "ranks.h", "trainer.h"}
    for layouts in ([(1, 0), (3, 3)], [(2, 3), (2, 1)], [(3, 2), (1, 3)]):
        check_zero_against_torch(prefix, tmp_path_factory.mktemp("zero"), layouts)
    folder = tmp_path_factory.mktemp("generate")
    check_generation_against_transformers(prefix, folder)

    config = write_config(folder, 2, gradient_clipping="high")
    refused = subprocess.run(
        command(prefix, 1, "zero", config, "1", folder / "saved"), capture_output=True, text=True
    )
    assert refused.returncode == 1 and "gradient_clipping" in refused.stderr
