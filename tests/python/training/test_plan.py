"""`shoal plan` against real runs and ZeRO's formulas, and the check that `shoal train` makes with it."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field

import pytest
from conftest import SHOAL
from mock_hub import NAME, MockHub
from runs import Run, shoal
from tiny_models import write_rows
from tokenizers import Tokenizer, models

GIB = 2**30
LETTERS = "".join(chr(0x4E00 + index) for index in range(7999))


def shape(model_type, hidden=512, layers=8, heads=8, vocabulary=8000, **keys):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return (
        {"model_type": model_type, "vocab_size": vocabulary, "max_position_embeddings": 4096} | sizes | keys
    )


GROUPED = {"num_key_value_heads": 2, "intermediate_size": 1408}
EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 4, "output_router_logits": True}
GEMMA4 = {"num_key_value_heads": 2, "intermediate_size": 768, "head_dim": 128, "global_head_dim": 256}
LINEAR_HEADS = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GPT2 = {"n_embd": 512, "n_layer": 8, "n_head": 8, "n_positions": 2048, "vocab_size": 8000}
# About 30 million parameters each, so that the program's own memory is the lesser part.
MODELS = {
    "llama": shape("llama", **GROUPED),
    "qwen3": shape("qwen3", **GROUPED, head_dim=128, tie_word_embeddings=True, vocabulary=32000),
    "gemma2": shape("gemma2", **GROUPED, head_dim=128, vocabulary=32000),
    "gemma3": shape("gemma3_text", **GROUPED, head_dim=128, vocabulary=32000, sliding_window=256),
    "gemma4": shape(
        "gemma4_text",
        layers=12,
        **GEMMA4,
        num_kv_shared_layers=6,
        vocab_size_per_layer_input=8000,
        hidden_size_per_layer_input=256,
    ),
    "gemma4_moe": shape(
        "gemma4_text",
        layers=4,
        **GEMMA4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        enable_moe_block=True,
        num_experts=12,
        top_k_experts=4,
        moe_intermediate_size=192,
    ),
    "smollm3": shape("smollm3", **GROUPED, pad_token_id=0),
    "glm4": shape("glm4", **GROUPED, pad_token_id=0),
    "olmo2": shape("olmo2", intermediate_size=1408),
    "gpt_neox": shape("gpt_neox", intermediate_size=2048),
    "cohere2": shape("cohere2", **GROUPED),
    "phi3": shape("phi3", **GROUPED, pad_token_id=0),
    "phi": shape("phi", intermediate_size=2048, qk_layernorm=True),
    "gpt2": {"model_type": "gpt2", **GPT2},
    "opt": shape("opt", ffn_dim=2048, do_layer_norm_before=False, word_embed_proj_dim=256),
    "falcon": shape("falcon"),
    "falcon_alibi": shape("falcon", alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "mixtral": shape("mixtral", layers=4, **EXPERTS, intermediate_size=384, num_local_experts=8),
    "granitemoe": shape("granitemoe", layers=4, **EXPERTS, intermediate_size=256, num_local_experts=16),
    "gpt_oss": shape("gpt_oss", layers=4, **EXPERTS, head_dim=64, intermediate_size=384, num_local_experts=8),
    "glm4_moe": shape(
        "glm4_moe",
        layers=4,
        **EXPERTS,
        intermediate_size=1408,
        n_routed_experts=16,
        moe_intermediate_size=256,
    ),
    "deepseek_v3": shape(
        "deepseek_v3",
        intermediate_size=1408,
        q_lora_rank=256,
        kv_lora_rank=128,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=6,
        n_routed_experts=16,
        moe_intermediate_size=128,
    ),
    "qwen2_moe": shape(
        "qwen2_moe",
        layers=4,
        **EXPERTS,
        intermediate_size=1408,
        num_experts=12,
        moe_intermediate_size=192,
        shared_expert_intermediate_size=768,
    ),
    "qwen3_5": shape("qwen3_5_text", **GROUPED, **LINEAR_HEADS, head_dim=64),
}
LLAMA_70B = shape("llama", 8192, 80, 64, 128256, num_key_value_heads=8, intermediate_size=28672)
PARAMETERS_70B = 70_553_706_496

NVME = {"device": "nvme", "nvme_path": "swap"}
OFFLOADS = {
    "": {},
    "cpu": {"offload_optimizer": {"device": "cpu"}},
    "cpu-all": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
    "nvme": {"offload_optimizer": NVME},
    "nvme-half": {"offload_optimizer": NVME | {"ratio": 0.5}},
    "nvme-all": {"offload_optimizer": NVME, "offload_param": NVME},
    "super": {"offload_optimizer": {"super_offload": True}},
    "super-nvme": {"offload_optimizer": NVME | {"super_offload": True}},
    "zenflow": {"zenflow": {"update_interval": 2}},
    "zenflow-overlap": {"zenflow": {"update_interval": 2, "overlap_step": True, "topk_ratio": 0.3}},
}


@dataclass(frozen=True)
class Case:
    stage: int = 2
    ranks: int = 1
    tokens: int = 64
    offload: str = ""
    model: str = "llama"
    flags: str = ""
    gpu: bool = field(default=False, kw_only=True)

    def config(self):
        """A device's peak leaves the program out, and the simulated one is slow, so its models are narrow."""
        is_width = re.compile("size|dim|n_embd").search
        scale = 4 if self.gpu else 1
        return {key: value // scale if is_width(key) else value for key, value in MODELS[self.model].items()}

    def __str__(self):
        words = [self.model, f"stage{self.stage}", f"ranks{self.ranks}", self.tokens, self.offload]
        words += ["gpu" * self.gpu, *re.sub(r"--(reward-regex \S+)?", "", self.flags).split()]
        return "-".join(str(word) for word in words if word)


def grpo(generations, new_tokens, flags=""):
    """About half of the samples get the reward, so none has an advantage of 0 and is left out."""
    sampling = f"--generations {generations} --max-new-tokens {new_tokens}"
    return f"--objective grpo {sampling} --reward-regex ^[{LETTERS[0]}-{LETTERS[4000]}] {flags}"


QUICK = [
    Case(1, 2, flags="--dtype fp32"),
    Case(3, 3, offload="nvme-all"),
    Case(2, 1, 384, flags="--lora-rank 8"),
    Case(3, 2, 128, "super", "mixtral", "--activation-checkpointing"),
    Case(3, 2, 128, "cpu-all", gpu=True),
    Case(2, 1, 64, flags=grpo(8, 16, "--lora-rank 8 --grad-accum 2")),
]
GRID = [
    *(Case(stage, ranks, 1024 if stage + ranks == 4 else 64) for stage in range(4) for ranks in (1, 2, 3)),
    *(Case(3, 2, 64, offload) for offload in OFFLOADS if offload),
    *(Case(2, 1, 64, offload) for offload in ("nvme", "nvme-half", "super-nvme", "zenflow")),
    Case(0, 2, 64, "nvme"),
    Case(1, 2, 64, "zenflow-overlap"),
    *(Case(2, 1, 1024, "", model) for model in MODELS if model != "llama"),
    *(Case(2, 1, 1024, "", model, "--dtype fp32") for model in ("phi", "mixtral")),
    *(Case(2, 1, 1024, "", model, "--lora-rank 16") for model in ("gpt2", "qwen2_moe")),
    Case(2, 1, 1024, flags="--lora-rank 16 --lora-dora"),
    Case(2, 1, 1024, flags="--lora-rank 16 --lora-dora --lora-dropout 0.1"),
    Case(2, 1, 1024, "", "qwen3", "--lora-rank 16 --lora-dora --lora-targets q_proj,embed_tokens,lm_head"),
    *(
        Case(2, 1, 1024, "", model, "--lora-rank 16 --lora-target-parameters gate_up_proj,down_proj")
        for model in ("qwen2_moe", "gpt_oss")
    ),
    *(Case(3, 2, 512, "", model, "--tensor-parallel 2") for model in ("llama", "mixtral", "olmo2")),
    *(Case(3, 2, flags=f"--optimizer {rule}") for rule in ("muon", "lion")),
    Case(0, 1, flags="--optimizer muon"),
    Case(3, 4, 256, flags="--tensor-parallel 2"),
    Case(2, 2, 256, flags="--micro-batch 3 --grad-accum 2 --dtype fp16"),
    Case(3, 2, 2048, "", "gemma4", "--activation-checkpointing"),
    Case(3, 2, 512, "", "gemma4", "--tensor-parallel 2"),
    Case(3, 2, 1024, "", "gemma4", "--lora-rank 16"),
    Case(2, 1, 1024, "cpu", "gemma4", gpu=True),
    Case(3, 2, 2048, flags="--activation-checkpointing"),
    Case(3, 2, 1024, "nvme-all", flags="--lora-rank 16 --lora-dropout 0.1"),
    Case(2, 1, 1024, flags="--freeze *embed* --freeze *.layers.[0-4].*"),
    *(Case(stage, 2, 512, gpu=True) for stage in range(4)),
    *(Case(3, 2, 256, offload, gpu=True) for offload in OFFLOADS if offload),
    *(Case(2, 1, 1024, "cpu", model, gpu=True) for model in ("qwen3", "gpt2", "mixtral", "gemma2")),
    Case(3, 2, 1024, flags="--lora-rank 16 --activation-checkpointing", gpu=True),
    Case(3, 2, flags="--optimizer muon", gpu=True),
    Case(2, 1, 512, flags="--lora-rank 16 --quantize int4 --activation-checkpointing"),
    Case(3, 2, 512, "", "qwen2_moe", "--lora-rank 16 --quantize int8"),
    Case(3, 2, 512, flags="--lora-rank 16 --quantize int4", gpu=True),
    Case(2, 1, 1024, "cpu", "qwen3_5", gpu=True),
    *(
        Case(2, 1, 384, flags=f"--objective {objective} --micro-batch 2 {flags}")
        for objective in ("dpo", "kto")
        for flags in ("", "--lora-rank 16 --quantize int4")
    ),
    Case(2, 1, 192, flags=grpo(8, 64)),
    Case(3, 2, 64, flags=grpo(4, 16, "--beta 0.1")),
    Case(2, 2, 128, flags=grpo(8, 32, "--tensor-parallel 2")),
    Case(2, 1, 128, "", "olmo2", grpo(8, 48, "--lora-rank 8 --grad-accum 4 --activation-checkpointing")),
    Case(2, 1, 128, "", "qwen2_moe", grpo(8, 32, "--lora-rank 8 --quantize int4 --beta 0.1")),
    Case(2, 1, 64, "", "qwen3_5", grpo(8, 16, "--lora-rank 8")),
    Case(2, 1, 320, "", "gemma3", grpo(8, 16, "--lora-rank 8 --lora-train-full o_proj --beta 0.1")),
    Case(3, 2, 64, flags=grpo(4, 16, "--beta 0.1 --grad-accum 2"), gpu=True),
    Case(2, 1, 512, flags="--lora-rank 16 --lora-dora --quantize int4"),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOAL_ACCELERATOR", "cpu")


def write_model(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_config(path, **sections):
    path.write_text(json.dumps(sections))
    return path


def rows_of(tmp_path, *lengths):
    rows = [{"input_ids": [(7 * row + at) % 2000 for at in range(n)]} for row, n in enumerate(lengths)]
    return write_rows(tmp_path / "rows.jsonl", rows)


def write_tokenizer(folder):
    """Each of LETTERS is a token."""
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS)}, []))
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_config(folder / "tokenizer_config.json", eos_token="<eos>")


def rows_for(tmp_path, case, model):
    """Rows as long as the plan takes them to be."""
    given = dict(re.findall(r"--(objective|max-new-tokens) (\S+)", case.flags))
    if not given:
        return rows_of(tmp_path, *[case.tokens] * 24)
    write_tokenizer(model)

    def row(index):
        text = LETTERS[index : index + case.tokens]
        if given["objective"] == "grpo":
            return {"prompt": text[int(given["max-new-tokens"]) :]}
        if given["objective"] == "dpo":
            return {"prompt": text[0], "chosen": text[2:], "rejected": text[:-2]}
        return {"prompt": text[0], "completion": text[2:], "label": index % 2 == 0}

    return write_rows(tmp_path / "rows.jsonl", [row(index) for index in range(24)])


def plan_text(*arguments):
    return subprocess.check_output([SHOAL, "plan", *map(str, arguments)], text=True, timeout=60)


def plan(*arguments):
    return json.loads(plan_text(*arguments, "--json"))


def start(tmp_path, model):
    """Gives the model weights, without which LoRA is refused."""
    flags = ["--steps", 0, "--optimizer", "sgd", "--output", tmp_path / "base"]
    shoal("train", "--model", model, "--data", rows_of(tmp_path, 2), *flags)
    return tmp_path / "base"


@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(case, marks=pytest.mark.exhaustive) for case in GRID], ids=str
)
@pytest.mark.unsanitized
def test_the_plan_is_within_a_tenth_of_the_measured_peak(tmp_path, case, record_property):
    model = write_model(tmp_path / "model", case.config())
    zero = {"stage": case.stage} | OFFLOADS[case.offload]
    zero |= {"reduce_bucket_size": 1e9, "allgather_bucket_size": 1e9}  # They must cost nothing.
    config = write_config(tmp_path / "ds.json", zero_optimization=zero, bf16={"enabled": "auto"})
    flags = ["--config", config, "--ranks", case.ranks, "--seq-len", case.tokens, *case.flags.split()]
    predicted = plan("--model", model, *flags, "--device", "gpu" if case.gpu else "cpu")

    if "lora" in case.flags or "objective" in case.flags:
        model = start(tmp_path, model)
    flags += ["--model", model, "--data", rows_for(tmp_path, case, model), "--output", tmp_path / "out"]
    env = {"SHOAL_ACCELERATOR": "simulated", "SHOAL_SIMULATED_MIB": "4096"} if case.gpu else {}
    steps = 4 if "zenflow" in case.offload else 2
    run = Run(tmp_path / "out", shoal("train", *flags, "--steps", steps, env=env))
    measured = run.column("peak_device_bytes" if case.gpu else "peak_memory_bytes")[-1]
    ratio = predicted["device_bytes" if case.gpu else "host_bytes"] / measured
    record_property("ratio", ratio)
    record_property("measured", measured)
    shutil.rmtree(tmp_path / "out")
    assert 0.9 <= ratio <= 1.1


@pytest.mark.parametrize(
    ("stage", "whole", "sharded"), [(0, 2 + 4 + 12, 0), (1, 2 + 4, 12), (2, 2, 4 + 12), (3, 0, 2 + 4 + 12)]
)
def test_a_70b_model_on_1024_ranks_follows_zeros_formulas(tmp_path, stage, whole, sharded):
    model = write_model(tmp_path / "model", LLAMA_70B)
    answer = plan("--model", model, "--ranks", 1024, "--zero-stage", stage, "--device", "gpu")
    assert answer["parameters"] == answer["trainable_parameters"] == PARAMETERS_70B
    state = sum(answer["parts"][name]["device_bytes"] for name in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(PARAMETERS_70B * (whole + sharded / 1024))
    assert answer["disk_bytes"] == 0


def test_grpo_adds_a_reference_and_a_cache_that_shrinks_to_fit(tmp_path):
    flags = ["--model", write_model(tmp_path / "model", LLAMA_70B), "--objective", "grpo", "--seq-len", 1024]

    def part(name, *more):
        return plan(*flags, *more)["parts"][name]["host_bytes"]

    assert part("weights", "--beta", 0.1) == 2 * part("weights") == 4 * PARAMETERS_70B
    flags += ["--lora-rank", 8, "--quantize", "int4", "--activation-checkpointing"]
    assert part("weights", "--beta", 0.1) == part("weights")
    tokens = 4 * (512 + 8 * 512)  # A prompt's samples share its keys and values.
    assert part("sampler", "--grad-accum", 4) == pytest.approx(tokens * 80 * 2 * 8 * 128 * 2, rel=0.05)
    flags += ["--generations", 2, "--max-new-tokens", 8, "--grad-accum", 64]
    assert part("sampler", "--host-memory", "64GB") < 0.4 * (64e9 - part("weights")) < part("sampler")
    assert "--reward COMMAND" in plan_text(*flags, "--host-memory", "64GB")


def test_offload_moves_the_state_and_touches_no_folder(tmp_path):
    model = write_model(tmp_path / "model", LLAMA_70B)
    zero = {"stage": 3, "offload_optimizer": NVME, "offload_param": {"device": "cpu"}}
    config = write_config(tmp_path / "ds.json", zero_optimization=zero, bf16={"enabled": True})
    answer = plan("--model", model, "--ranks", 8, "--config", config, "--device", "gpu")
    assert answer["disk_bytes"] == PARAMETERS_70B * 16 // 8
    assert answer["parts"]["weights"]["host_bytes"] == PARAMETERS_70B * 2 // 8
    assert not (tmp_path / "swap").exists()


def test_a_smaller_budget_gives_up_speed_in_steps_and_keeps_the_batch(tmp_path):
    model = write_model(tmp_path / "model", LLAMA_70B)

    def choice(device, host):
        flags = ["--ranks", 16, "--hosts", 2, "--micro-batch", 4, "--grad-accum", 3, "--disk-space", "9TB"]
        answer = plan(
            "--model", model, *flags, "--device-memory", f"{device}GiB", "--host-memory", f"{host}GiB"
        )
        assert answer["device_bytes"] <= device * GIB and 8 * answer["host_bytes"] <= host * GIB
        config = answer["ds_config"]
        assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] == 12
        zero = config["zero_optimization"]
        offload = zero.get("offload_optimizer", {}).get("device")
        return zero["stage"], offload, "--activation-checkpointing" in answer["flags"]

    assert choice(4000, 2000) == (2, None, False)
    assert choice(200, 2000) == (3, None, True)
    assert choice(40, 2000) == (3, "cpu", True)
    assert choice(40, 50) == (3, "nvme", True)


def test_several_hosts_get_a_launcher_and_zenflow_stays(tmp_path):
    zero = {"stage": 2, "zenflow": {"update_interval": 4, "topk_ratio": 0.01}, "offload_param": NVME}
    config = write_config(tmp_path / "ds.json", zero_optimization=zero, bf16={"enabled": True})
    flags = ["--model", write_model(tmp_path / "model", LLAMA_70B), "--config", config]
    flags += ["--ranks", 4, "--hosts", 2, "--seq-len", 64, "--device-memory"]
    for budget, weights in [("80GB", None), ("40GB", {"device": "cpu"})]:
        chosen = plan(*flags, budget)["ds_config"]["zero_optimization"]
        assert (chosen["stage"], chosen["zenflow"], chosen.get("offload_param")) == (
            3,
            zero["zenflow"],
            weights,
        )
    command = plan_text(*flags, "80GB").splitlines()[-1]
    assert "--num_nodes 2 --num_gpus 2 shoal train" in command and "--ranks" not in command


@pytest.mark.unsanitized
def test_the_printed_command_trains_within_the_budget(tmp_path):
    model = write_model(tmp_path / "my model", MODELS["llama"])
    given = write_config(tmp_path / "given.json", train_batch_size=2, optimizer={"type": "Lamb"})
    flags = ["--config", given, "--seq-len", 32, "--freeze", "*norm*", "--zero-stage", 1]
    text = plan_text("--model", model, *flags, "--host-memory", "0.45GB")
    (tmp_path / "ds_config.json").write_text(text[text.index("{") : text.rindex("}") + 1])
    words = shlex.split(text.splitlines()[-1].replace("FILE", str(rows_of(tmp_path, 32, 32))))
    run = Run(tmp_path / "FOLDER", shoal(*words[1:], "--strict-config"))
    assert "nvme" in run.stderr and "Lamb" in run.stderr
    assert run.column("tokens") == [64]
    assert run.column("peak_memory_bytes")[0] <= 0.45e9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host-memory 1GiB --disk-space 1GB", "No stage, micro-batch or offload makes it fit"),
        ("--host-memory 200GB --disk-space 0", "It would fit on 8 such hosts"),
        ("--host-memory lots", '--host-memory is "lots"; write a size such as 24GB'),
        ("--host-memory 24GBs", "write a size"),
        ("--host-memory 24GB --device gpu", "needs --device-memory"),
        ("--ranks 3 --hosts 2", "does not divide 3 ranks"),
        ("--objective grpo --seq-len 512", "leaves no room for a prompt"),
        ("--generations 4", "is for --objective grpo"),
        ("--freeze nothing", "matches no parameter"),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, flags, message):
    model = write_model(tmp_path / "model", LLAMA_70B)
    assert message in shoal("plan", "--model", model, *flags.split(), exit_code=2)


def test_neither_the_plan_nor_a_refused_run_downloads_weights(tmp_path):
    hub = MockHub()
    try:
        config = LLAMA_70B | {"num_hidden_layers": 1000}
        hub.push({"config.json": json.dumps(config).encode(), "model.safetensors": b"never read"})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
        shoal("plan", "--model", NAME, env=env)
        flags = ["--data", rows_of(tmp_path, 9), "--output", tmp_path / "out", "--ranks", 2]
        said = shoal("train", "--model", NAME, *flags, env=env, exit_code=2)
        assert "of host memory for 2 ranks" in said and "--no-memory-check" in said
        assert not [request for request in hub.seen if "safetensors" in request.path]
        assert not (tmp_path / "out").exists()
    finally:
        hub.close()


def test_a_refused_run_names_a_config_that_fits_and_can_be_forced(tmp_path):
    model = write_model(tmp_path / "model", MODELS["llama"] | {"num_hidden_layers": 2})
    env = {"SHOAL_ACCELERATOR": "simulated", "SHOAL_SIMULATED_MIB": "160"}
    arguments = ["train", "--model", model, "--data", rows_of(tmp_path, 16), "--output"]
    said = shoal(*arguments, "refused", "--zero-stage", 1, env=env, exit_code=2)
    assert "of memory on each GPU, and 160.0 MiB is available" in said and "in place of --zero-stage" in said
    (tmp_path / "ds.json").write_text(said[said.index("{") : said.rindex("}") + 1])
    fitted = Run(tmp_path / "fitted", shoal(*arguments, "fitted", "--config", "ds.json", env=env))
    forced = Run(tmp_path / "forced", shoal(*arguments, "forced", "--no-memory-check", env=env))
    assert fitted.column("peak_device_bytes")[0] < 160 * 2**20 < forced.column("peak_device_bytes")[0]
    assert fitted.column("loss") == forced.column("loss")


def test_the_check_counts_the_real_rows_and_not_the_limits(tmp_path):
    model = write_model(tmp_path / "model", MODELS["llama"] | {"num_hidden_layers": 1})
    limits = ["--seq-len", 10**6, "--micro-batch", 10**6]
    assert plan("--model", model, *limits)["host_bytes"] > 10**15
    said = shoal("train", "--model", model, *limits, "--data", rows_of(tmp_path, 5, 9), "--output", "out")
    assert "fit" not in said


def test_a_run_too_large_for_its_swap_folder_is_refused(tmp_path):
    free = os.statvfs(tmp_path).f_bavail * os.statvfs(tmp_path).f_bsize
    layer_bytes = 18 * 3 * 512 * 2**17
    config = MODELS["llama"] | {"intermediate_size": 2**17, "num_hidden_layers": 2 * free // layer_bytes + 1}
    zero = {"stage": 3} | OFFLOADS["nvme-all"]
    flags = ["--config", write_config(tmp_path / "ds.json", zero_optimization=zero), "--output", "out"]
    model = write_model(tmp_path / "model", config)
    said = shoal("train", "--model", model, "--data", rows_of(tmp_path, 2), *flags, exit_code=2)
    assert 'of space in "swap"' in said or "nvme_path is a tmpfs" in said
