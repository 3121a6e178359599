"""The layout never changes the answer: `shoal train` against transformers and torch.optim.AdamW."""

import dataclasses
import itertools
import json
import math
import shutil

import pytest
import reference
import torch
import transformers
from reference import ADAMW, Job
from runs import (
    EVERY_LAYOUT,
    FEW_LAYOUTS,
    ONE_PROCESS,
    SHARDED,
    Layout,
    Run,
    assert_identical,
    assert_matches,
    assert_same_bits,
    assert_same_change,
    assert_same_metrics,
    cases,
    on,
    shoal,
    train,
)
from safetensors.torch import save_file
from tiny_models import (
    LLAMA_LIKE,
    MASKED,
    copy_with_config,
    ragged_rows,
    read_weights,
    tiny_model,
    write_rows,
)

# The rows have 2 to 70 tokens, so some fall on each side of the original length.
ORIGINAL = {"original_max_position_embeddings": 32}
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 2.5},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    "yarn_tuned": {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 3.0,
        "beta_slow": 0.3,
        "attention_factor": 1.3,
        "truncate": False,
        **ORIGINAL,
    },
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0],
        "long_factor": [1.2, 1.9, 2.7, 3.5, 4.4],
        **ORIGINAL,
    },
}


def scaled_llama(scaling):
    return tiny_model(
        "llama_tied",
        rope_parameters={"rope_theta": 300.0, **ROPE_SCALINGS[scaling]},
        max_position_embeddings=32 if scaling == "dynamic" else 128,
    )


def check(scratch, job, layout, **options):
    assert_matches(train(scratch, job, layout, **options), reference.train(job))


@on(
    [Layout(stage, ranks, more) for stage in range(4) for ranks in (1, 2, 3) for more in (False, True)],
    usual=EVERY_LAYOUT,
)
def test_tied_llama_matches_in_every_layout(tmp_path, layout):
    job = Job(tiny_model("llama_tied"))
    run, expected = train(tmp_path, job, layout), reference.train(job)
    assert_same_metrics(run, expected, tolerance=1e-5)
    assert_same_change(run.weights, expected)
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(
    ("family", "layout"),
    cases(
        itertools.product([family for family in LLAMA_LIKE if family != "llama_tied"], EVERY_LAYOUT),
        usual=[
            ("llama_biased", Layout(2, 3, accumulate=True)),
            ("mistral", Layout(1, 2, accumulate=True)),
            ("qwen2", Layout(3, 2, accumulate=True)),
            ("qwen3", Layout(3, 3)),
        ],
    ),
    ids=str,
)
def test_family_matches(tmp_path, family, layout):
    job = Job(tiny_model(family))
    assert min(reference.train(job).grad_norms) > job.clipping
    check(tmp_path, job, layout)


def test_the_norm_is_also_reported_after_clipping(tmp_path):
    job = Job(tiny_model("llama_tied"), clipping=1e9)
    first = reference.train(job).grad_norms[0]
    for limit in (2 * first, first / 3):
        run = train(tmp_path, dataclasses.replace(job, clipping=limit), Layout(3, 2))
        assert run.column("clipped_grad_norm")[0] == pytest.approx(min(first, limit), rel=1e-4)


@pytest.mark.parametrize("family", cases(LLAMA_LIKE, usual=["llama_biased", "mistral", "qwen3"]))
def test_plain_kernels_match(tmp_path, family):
    check(tmp_path, Job(tiny_model(family)), SHARDED, env={"SHOAL_KERNELS": "plain"})


def test_another_instruction_set_can_be_chosen(tmp_path):
    job = Job(tiny_model("llama_tied"))
    refusal = train(tmp_path, job, ONE_PROCESS, env={"SHOAL_KERNELS": "MMX"}, exit_code=2).stderr
    narrowest = refusal.partition("instruction sets:")[2].split()[-1]
    check(tmp_path, job, ONE_PROCESS, env={"SHOAL_KERNELS": narrowest})


@pytest.mark.parametrize(
    ("clipping", "layout"), [(0, SHARDED), (100, ONE_PROCESS)], ids=["off", "out_of_reach"]
)
def test_gradients_are_left_alone_without_clipping(tmp_path, clipping, layout):
    check(tmp_path, Job(tiny_model("llama_tied"), clipping=clipping), layout)


def test_sliding_window_on_the_later_layers_only(tmp_path):
    model = tiny_model("qwen2", use_sliding_window=True, sliding_window=7, max_window_layers=1)
    check(tmp_path, Job(model), ONE_PROCESS)


@pytest.mark.parametrize("scaling", ROPE_SCALINGS)
def test_rope_scaling(tmp_path, scaling):
    check(tmp_path, Job(scaled_llama(scaling)), ONE_PROCESS)


@pytest.mark.parametrize(("scaling", "type_key"), [(None, None), ("linear", "type"), ("llama3", "rope_type")])
def test_config_as_transformers_4_wrote_it(tmp_path, scaling, type_key):
    model = scaled_llama(scaling) if scaling else tiny_model("llama_tied")
    rope = json.loads((model / "config.json").read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    old = copy_with_config(
        model,
        tmp_path / "old",
        without=("rope_parameters", "dtype", "head_dim", "mlp_bias"),
        rope_theta=theta,
        rope_scaling={type_key: kind, **rope} if scaling else None,
        torch_dtype="float32",
        transformers_version="4.40.0",
    )
    assert_matches(train(tmp_path, Job(old), ONE_PROCESS), reference.train(Job(model)))


@pytest.mark.parametrize(
    "dtype", cases([torch.float32, torch.float16, torch.bfloat16], usual=[torch.float16]), ids=str
)
def test_sharded_files_of_any_dtype(tmp_path, dtype):
    model = tiny_model("llama_biased", dtype=dtype, max_shard_size="20KB")
    assert len(list(model.glob("*.safetensors"))) > 2
    check(tmp_path, Job(model), Layout(3, 3))


@pytest.mark.parametrize("family", ["llama_tied", "llama_biased"])
def test_looking_up_the_padding_token_gives_its_row_no_gradient(tmp_path, family):
    padding = 11
    rows = [{"input_ids": [*row["input_ids"], padding, 3, padding, 5]} for row in ragged_rows(12)]
    check(tmp_path, Job(tiny_model(family, pad_token_id=padding), rows=rows), ONE_PROCESS)


@pytest.mark.parametrize(
    ("last_batch", "layout"),
    cases(
        itertools.product([1, 5], [Layout(1, 2, accumulate=True), Layout(3, 3)]),
        usual=[(1, Layout(3, 3)), (5, Layout(1, 2, accumulate=True))],  # Ranks without rows; one row short.
    ),
    ids=str,
)
def test_an_epoch_ends_with_a_short_batch(tmp_path, last_batch, layout):
    check(tmp_path, Job(tiny_model("llama_tied"), rows=ragged_rows(12 + last_batch)), layout)


@on([Layout(2, 1, accumulate=True), Layout(3, 3)])
def test_fully_masked_micro_batch(tmp_path, layout):
    rows = ragged_rows(6)
    # Whether rows are dealt in runs or in turn, some micro-batch has none but these.
    for index in (0, 1, 3):
        rows[index]["labels"] = [MASKED] * len(rows[index]["input_ids"])
    check(tmp_path, Job(tiny_model("llama_tied"), rows=rows), layout)


@pytest.mark.parametrize("bf16", cases([False, True], usual=[False]), ids=["fp32", "bf16"])
def test_a_rerun_is_bit_identical(tmp_path, bf16):
    job, layout = Job(tiny_model("qwen3")), Layout(3, 3, accumulate=True)
    first, second = (train(tmp_path, job, layout, config={"bf16": {"enabled": bf16}}) for _ in range(2))
    assert_identical(first, second)


@on(FEW_LAYOUTS, usual=[ONE_PROCESS, Layout(3, 3)])
def test_bf16_follows_fp32(tmp_path, layout):
    job = Job(tiny_model("llama_biased", dtype=torch.bfloat16))
    run = train(tmp_path, job, layout, config={"bf16": {"enabled": True}})
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.bfloat16}
    # bf16 keeps 8 bits: rounding the exported weights alone costs a twentieth of their change.
    assert_same_metrics(run, reference.train(job), tolerance=2e-2)
    assert_same_change(run.weights, reference.train(job), tolerance=0.15)


@pytest.mark.parametrize(("family", "dtype"), [("llama_tied", torch.float32), ("qwen2", torch.bfloat16)])
def test_no_steps_return_the_input_weights(tmp_path, family, dtype):
    model = tiny_model(family, dtype=dtype)
    config = {"bf16": {"enabled": dtype == torch.bfloat16}}
    run = train(tmp_path, Job(model, steps=0), Layout(3, 3), config=config)
    assert_same_bits(run.weights, read_weights(model))


@pytest.mark.parametrize(("family", "layout"), [("llama_tied", SHARDED), ("qwen2", ONE_PROCESS)], ids=str)
def test_transformers_loads_the_export(tmp_path, family, layout):
    # Training in fp32 from bf16 files, so that the export's config must name another dtype than the input's.
    job = Job(tiny_model(family, dtype=torch.bfloat16), eval_rows=ragged_rows(3, seed=1))
    run = train(tmp_path, job, layout)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(run.output, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.float32
    loss = reference.mean_loss(model, job.eval_rows).item()
    assert loss == pytest.approx(reference.train(job).eval_losses[-1], rel=1e-4)


def test_unknown_family_is_refused_by_name(tmp_path):
    model = copy_with_config(
        tiny_model("llama_tied"), tmp_path / "model", model_type="mamba", architectures=["MambaForCausalLM"]
    )
    assert "mamba" in train(tmp_path, Job(model), ONE_PROCESS, exit_code=2).stderr.lower()


@pytest.mark.parametrize("fault", ["missing", "transposed"])
def test_faulty_tensor_is_refused_by_name_and_once(tmp_path, fault):
    name = "model.layers.1.mlp.up_proj.weight"
    model = shutil.copytree(tiny_model("llama_tied"), tmp_path / "model")
    weights = {key: tensor.clone() for key, tensor in read_weights(model).items()}
    tensor = weights.pop(name)
    if fault == "transposed":
        weights[name] = tensor.T.contiguous()
    save_file(weights, model / "model.safetensors")
    stderr = train(tmp_path, Job(model), Layout(3, 3), exit_code=2).stderr
    assert sum(name in line for line in stderr.splitlines()) == 1, stderr


def test_the_decay_flag_spares_norms_and_biases(tmp_path):
    undecayed = reference.optimizer("AdamW", lr=2e-3, eps=1e-6)
    check(tmp_path, Job(tiny_model("llama_biased"), undecayed, matrix_decay=0.5), ONE_PROCESS)


def test_flags_alone_do_what_a_config_does(tmp_path):
    job = Job(tiny_model("llama_tied"), reference.optimizer("AdamW", lr=2e-3), matrix_decay=0.1)
    paths = ["--model", job.model, "--data", write_rows(tmp_path / "rows.jsonl", job.rows)]
    layout = ["--ranks", 2, "--zero-stage", 3, "--micro-batch", 1, "--grad-accum", 3, "--dtype", "fp32"]
    update = ["--optimizer", "adamw", "--lr", 2e-3, "--weight-decay", 0.1, "--max-grad-norm", job.clipping]
    stderr = shoal(
        "train", *paths, *layout, *update, "--steps", 10, "--no-shuffle", "--output", tmp_path / "out"
    )
    assert_identical(Run(tmp_path / "out", stderr), train(tmp_path, job, SHARDED))


def test_warm_up_schedule(tmp_path):
    job, peak = Job(tiny_model("llama_tied")), ADAMW["params"]["lr"]
    params = {"warmup_max_lr": peak, "warmup_num_steps": 4, "warmup_type": "linear", "total_num_steps": 10}
    run = train(tmp_path, job, ONE_PROCESS, config={"scheduler": {"type": "WarmupDecayLR", "params": params}})
    factors = (0, 0, 1 / 4, 2 / 4, 3 / 4, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6)  # DeepSpeed idles for two steps.
    assert run.column("lr") == pytest.approx([peak * factor for factor in factors])
    assert_matches(run, reference.train(job, factors))


@on(FEW_LAYOUTS, usual=FEW_LAYOUTS[1:])
def test_evaluation_loss(tmp_path, layout):
    job = Job(tiny_model("llama_tied"), eval_rows=ragged_rows(7, seed=1))
    run, expected = train(tmp_path, job, layout, "--eval-every", 4), reference.train(job)
    evaluated = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
    assert evaluated == pytest.approx({step: expected.eval_losses[step - 1] for step in (4, 8, 10)}, rel=1e-4)
    assert run.metrics[-1]["eval_perplexity"] == pytest.approx(math.exp(evaluated[10]))
    assert_matches(run, expected)
