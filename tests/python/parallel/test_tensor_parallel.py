"""No split of the layers changes the answer. `-m exhaustive` runs the whole cross product."""

import itertools
import random
from dataclasses import replace

import pytest
import reference
from reference import ADAMW, MUON, Job, optimizer
from runs import (
    ONE_PROCESS,
    Layout,
    assert_matches,
    assert_same_bits,
    assert_same_metrics,
    cases,
    shoal,
    train,
)
from tiny_models import (
    VOCABULARY,
    copy_with_config,
    ragged_rows,
    read_weights,
    sizes,
    tiny_adapter,
    tiny_model,
    write_rows,
)

from bench.generation import generate

MODELS = {
    "llama": ("llama_tied", {}),
    "14-and-2": ("qwen2", sizes(56, 14, 2, 37) | {"num_hidden_layers": 2}),
    "biased": ("llama_biased", {}),
    "qwen3": ("qwen3", {}),
    "qwen2_moe": ("qwen2_moe", {}),
}
RULES = {"adamw": ADAMW, "muon": MUON}


def model_named(name):
    family, overrides = MODELS.get(name, (name, {}))
    return tiny_model(family, **overrides)


def job_for(name, **options):
    return Job(model_named(name), **{"steps": 3} | options)


def split(tensor, data=1, stage=0):
    return Layout(stage, tensor * data, accumulate=stage >= 2, tensor=tensor)


def parallel(size, **keys):
    return {"tensor_parallel": {"autotp_size": size, **keys}}


def rules(**types):
    """A partition_config that gives layers, by their last name, a partition type."""
    specs = [
        {"patterns": [rf".*\.{name}\.weight$"], "partition_type": kind.removeprefix("gathered ")}
        | {"gather_output": kind.startswith("gathered")}
        for name, kind in types.items()
    ]
    return {"partition_config": {"layer_specs": specs}}


@pytest.mark.parametrize(
    ("name", "rule", "tensor", "data", "stage"),
    cases(
        [
            (name, rule, tensor, data, stage)
            for name in ("llama", "14-and-2", "qwen3", "qwen2_moe")
            for rule in RULES
            for tensor in (2, 3, 4)
            for data, stage in ((1, 0), (2, 0), (2, 1), (2, 2), (2, 3))
        ],
        usual=[
            ("llama", "adamw", 2, 2, 0),
            ("llama", "muon", 4, 1, 0),
            ("14-and-2", "adamw", 3, 1, 0),
            ("14-and-2", "muon", 3, 2, 3),
            ("qwen3", "muon", 2, 2, 1),
            ("qwen2_moe", "adamw", 2, 2, 2),
            ("qwen2_moe", "muon", 3, 1, 0),
        ],
    ),
)
def test_training_matches(tmp_path, name, rule, tensor, data, stage):
    job = job_for(name, optimizer=RULES[rule], eval_rows=ragged_rows(5, seed=1))
    run, expected = train(tmp_path, job, split(tensor, data, stage)), reference.train(job)
    assert_matches(run, expected)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected.eval_losses[-1], rel=1e-4)
    assert run.column("tokens") == [sum(len(row["input_ids"]) for row in b) for b in reference.batches(job)]
    assert f"{sum(weight.numel() for weight in expected.weights.values())} parameters" in run.stderr


@pytest.mark.parametrize(
    "rule",
    [
        optimizer(
            "Lamb", lr=2e-3, betas=[0.8, 0.97], eps=1e-6, weight_decay=0.1, min_coeff=0.01, max_coeff=10
        ),
        optimizer("Muon", **MUON["params"], per_head_muon=True),
    ],
    ids=["lamb", "per-head-muon"],
)
def test_rules_that_need_whole_tensors(tmp_path, rule):
    job = job_for("14-and-2", optimizer=rule)
    assert_matches(train(tmp_path, job, split(3), "--activation-checkpointing"), reference.train(job))


MIXED = rules(q_proj="column", k_proj="gathered column", o_proj="row", up_proj="column", down_proj="column")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("biased", {}),
        ("biased", MIXED),
        pytest.param("gpt2", {}, marks=pytest.mark.exhaustive),
        pytest.param("phi3", {}, marks=pytest.mark.exhaustive),
    ],
    ids=["paired", "mixed", "gpt2", "phi3"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_with_dropout_matches_one_process(tmp_path, name, keys):
    adapter = tiny_adapter(model_named(name), lora_dropout=0.3)
    job = job_for(name, adapter=adapter)
    expected = train(tmp_path, job, ONE_PROCESS).trajectory(read_weights(adapter))
    assert_matches(train(tmp_path, job, split(2, 2, 3), config=parallel(2, **keys)), expected)


def test_random_weights_do_not_depend_on_the_split(tmp_path):
    job = job_for("qwen2_moe", steps=0)
    runs = [train(tmp_path, job, layout, "--random-init") for layout in (ONE_PROCESS, split(3))]
    assert_same_bits(runs[1].weights, runs[0].weights)


OWN_PLAN = {
    "layers.*.self_attn.v_proj": "colwise_rep",
    "layers.*.self_attn.o_proj": "rowwise_split_input",
    "layers.*.mlp.gate_proj": "colwise",
    "layers.*.mlp.up_proj": "colwise",
    "layers.*.mlp.down_proj": "rowwise",
}
WHOLE_VOCABULARY = {"vocab_parallel_lm_head": False, "vocab_parallel_embedding": False}


@pytest.mark.parametrize(
    ("keys", "source", "line"),
    [
        ({}, "base_model_tp_plan in config.json", "o_proj (2) slicing row, 42 as 24 + 18"),
        ({"preset_model": "llama", **WHOLE_VOCABULARY}, "preset_model", "lm_head whole"),
        (MIXED, "layer_specs", "down_proj (2) gathered column, 39 as 16 + 23"),
        (rules(q_proj="row", v_proj="column", gate_proj="row"), "layer_specs", "q_proj (2) gathered column"),
    ],
    ids=["own", "preset", "mixed", "rows-first"],
)
def test_each_source_of_a_plan(tmp_path, keys, source, line):
    job = job_for("biased")
    model = copy_with_config(job.model, tmp_path / "model", base_model_tp_plan=OWN_PLAN)
    run = train(tmp_path, replace(job, model=model), split(2), "--print-plan", config=parallel(2, **keys))
    assert_matches(run, reference.train(job))
    assert f"{source}:" in run.stderr
    assert line in " ".join(run.stderr.split())


@pytest.mark.parametrize(
    ("name", "rule"), cases(itertools.product(["14-and-2", "granitemoe"], RULES), [("14-and-2", "adamw")])
)
def test_any_layout_resumes_any_other(tmp_path, name, rule):
    job, output = job_for(name, optimizer=RULES[rule], steps=4), tmp_path / "out"
    for step, layout in enumerate([split(3), ONE_PROCESS, split(2, 2, 3), split(4)], 1):
        flags = ["--resume"] if step > 1 else ["--save-every", 1]
        run = train(tmp_path, replace(job, steps=step), layout, *flags, output=output)
        assert "warning" not in run.stderr
    assert_matches(run, reference.train(job))


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp16", marks=pytest.mark.exhaustive)])
def test_16_bits_stay_close_to_one_process(tmp_path, dtype):
    job, config = job_for("14-and-2"), {dtype: {"enabled": True}}
    expected = train(tmp_path, job, ONE_PROCESS, config=config)
    run = train(tmp_path, job, split(3), config=config)
    assert_same_metrics(run, expected.trajectory({}), tolerance=2e-2)


def test_an_impossible_split_is_refused_before_anything_is_written(tmp_path):
    run = train(tmp_path, job_for("biased"), split(4), exit_code=2)
    assert "cannot split 3 attention heads among 4 tensor-parallel ranks; use at most 3" in run.stderr
    assert not run.output.exists()


def test_layers_that_share_keys_must_be_split_alike(tmp_path):
    model = tiny_model("gemma4_text")
    specs = [
        {"patterns": [r".*\.layers\.[01]\.self_attn\..*"], "partition_type": "skip"},
        {"patterns": [r".*\.[qkv]_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*\.o_proj\.weight$"], "partition_type": "row"},
    ]
    config = parallel(2, partition_config={"layer_specs": specs})
    assert (
        "give both the same rules" in train(tmp_path, Job(model), split(2), config=config, exit_code=2).stderr
    )


PROMPTS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (1, 7, 33)]
EIGHT_HEADS = {
    "14-and-2": model_named,
    "qwen2_moe": lambda name: tiny_model(name, num_attention_heads=8),
    "granitemoe": lambda name: tiny_model(name, **sizes(48, 8, 2, 27)),
}


@pytest.mark.parametrize(
    ("name", "ranks"),
    cases(
        itertools.product(EIGHT_HEADS, [2, 3, 8]),
        usual=[("14-and-2", 3), ("qwen2_moe", 2), ("granitemoe", 8)],
    ),
)
def test_generation_matches_one_process(name, ranks):
    model, flags = EIGHT_HEADS[name](name), ["--dtype", "fp32", "--max-batch-tokens", 13]
    expected = generate(model, PROMPTS, 12, *flags).replies
    replies = generate(model, PROMPTS, 12, *flags, "--tensor-parallel", ranks).replies
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply.token_ids == wanted.token_ids
        assert reply.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_generation_follows_and_prints_the_models_own_plan(tmp_path):
    model = copy_with_config(model_named("biased"), tmp_path / "model", base_model_tp_plan=OWN_PLAN)
    expected, replies = (generate(model, PROMPTS, 12, "--tensor-parallel", n).replies for n in (1, 2))
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    flags = ["--prompts", write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [1]}]), "--json"]
    flags += ["--max-new-tokens", 1, "--tensor-parallel", 2, "--print-plan"]
    assert shoal("generate", "--model", model, *flags).count("slicing row, 42 as 24 + 18") == 1
