"""DPO and KTO match TRL on every layout, and their reference stays the starting model."""

import json
import math
import signal
import subprocess
from dataclasses import replace

import pytest
import reference
import torch
from conftest import SHOAL
from preference_runs import Job, arguments, rows_for, train, trl_answer
from runs import (
    EVERY_LAYOUT,
    ON_A_DEVICE,
    ONE_PROCESS,
    SHARDED,
    Layout,
    Run,
    assert_identical,
    assert_matches,
    assert_same_metrics,
    cases,
    shoal,
)
from tiny_models import tiny_adapter, write_rows

OBJECTIVES = ["dpo", "kto"]
LAYOUTS = [*EVERY_LAYOUT, Layout(3, 2, tensor=2), Layout(2, 4, accumulate=True, tensor=2)]
NEW_LORA = ["--lora-rank", 5, "--lora-alpha", 7]
ZENFLOW = {"topk_ratio": 0.25, "select_strategy": "step", "select_interval": 4, "update_interval": 4}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def assert_matches_trl(folder, job, layout, *flags, **options):
    answer = trl_answer(job)
    run = train(folder, job, layout, "--no-shuffle", *flags, rows=answer.rows, **options)
    assert_matches(run, answer.trajectory)
    for line, expected in zip(run.metrics, answer.metrics, strict=True):
        if line["step"] == 1:  # All rewards are 0, so rounding decides how they compare.
            expected = {name: value for name, value in expected.items() if name != "reward_accuracy"}
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    return run


@pytest.mark.parametrize(
    ("objective", "layout"),
    cases(
        [(objective, layout) for objective in OBJECTIVES for layout in LAYOUTS],
        [("dpo", Layout(3, 3)), ("kto", Layout(3, 2, accumulate=True))],
    ),
    ids=str,
)
def test_full_training_matches_trl(tmp_path, objective, layout):
    run = assert_matches_trl(tmp_path, Job(objective), layout)
    assert objective == "dpo" or max(run.column("kl")) > 0.01, "the baseline played no part"
    assert run.metrics[0]["initial_eval_reward_margin"] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_existing_adapter_is_its_own_reference(tmp_path, objective):
    job = Job(objective)
    assert_matches_trl(tmp_path, replace(job, adapter=tiny_adapter(job.model)), SHARDED)


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_device_with_offload_matches_trl(tmp_path, objective):
    flags = ["--activation-checkpointing"]
    assert_matches_trl(tmp_path, Job(objective), SHARDED, *flags, offload=OFFLOAD, env=ON_A_DEVICE)


@pytest.mark.exhaustive
def test_a_mismatched_pair_is_cut_as_in_trl_even_after_a_longer_limit(tmp_path):
    # Both rows fit, but the second one's prompt with the first one's completion does not.
    job = Job("kto", seq_len=24, more_eval_rows=(("1", "abcde" * 4), ("12345" * 4, "a")))
    whole, rows = assert_matches_trl(tmp_path / "whole", job, ONE_PROCESS), trl_answer(job).rows
    flags = ["--no-shuffle", "--save-every", 1]
    train(tmp_path / "parts", replace(job, seq_len=64), ONE_PROCESS, *flags, rows=rows, steps=1)
    resumed = train(tmp_path / "parts", job, ONE_PROCESS, *flags, "--resume", rows=rows)
    assert resumed.column("eval_kl")[1:] == pytest.approx(whole.column("eval_kl")[1:], abs=1e-4)


@pytest.mark.exhaustive
def test_the_baseline_of_evaluated_pairs_takes_replies_to_other_prompts(tmp_path):
    run = assert_matches_trl(tmp_path, Job("kto", evaluates_pairs=True), ONE_PROCESS)
    assert max(run.column("eval_kl")) > 0.01


@pytest.mark.parametrize("objective", cases(OBJECTIVES, ["dpo"]))
def test_the_reference_of_a_new_adapter_is_the_base(tmp_path, objective):
    job = Job(objective)
    start = train(tmp_path / "start", job, ONE_PROCESS, *NEW_LORA, steps=0).output
    answer = trl_answer(replace(job, adapter=start))
    run = train(tmp_path / "new", job, SHARDED, *NEW_LORA, "--no-shuffle", rows=answer.rows)
    assert_matches(run, answer.trajectory)
    assert "starting model in" not in run.stderr


@pytest.mark.exhaustive
def test_a_new_adapter_that_trains_modules_whole_has_a_fixed_reference(tmp_path):
    job, flags = Job("dpo", "llama_biased"), [*NEW_LORA, "--lora-train-full", "lm_head"]
    start = train(tmp_path / "start", job, ONE_PROCESS, *flags, steps=0).output
    assert_identical(
        train(tmp_path / "new", job, ONE_PROCESS, *flags),
        train(tmp_path / "saved", replace(job, adapter=start), ONE_PROCESS),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("objective", "family"), [("dpo", "qwen2_moe"), ("kto", "qwen2_moe"), ("dpo", "mistral")]
)
def test_shuffled_steps_of_tokens_do_not_depend_on_the_layout(tmp_path, objective, family):
    job, flags = Job(objective, family), ["--batch-tokens", 70]
    plain = train(tmp_path / "plain", job, ONE_PROCESS, *flags)
    split = train(tmp_path / "split", job, Layout(3, 3), *flags, "--micro-batch-tokens", 2)
    assert_matches(split, plain.trajectory(reference.saved_weights(reference.load(job.model))))
    assert split.column("eval_loss") == pytest.approx(plain.column("eval_loss"), rel=1e-4)
    assert max(plain.column("tokens")) <= 70


@pytest.mark.exhaustive
def test_the_baseline_of_an_evaluation_covers_all_its_rows(tmp_path):
    many = write_rows(tmp_path / "many.jsonl", rows_for("kto", 150, seed=2))
    runs = []
    for layout in (ONE_PROCESS, Layout(0, 2, accumulate=True)):  # The second takes 128 rows at a time.
        words = arguments(tmp_path / str(layout), Job("kto", steps=3), layout)
        words[words.index("--eval-data") + 1] = many
        runs.append(Run(tmp_path / str(layout) / "out", shoal(*words)))
    assert max(runs[0].column("eval_kl")) > 0.01
    for name in ("eval_kl", "eval_loss"):
        assert runs[1].column(name) == pytest.approx(runs[0].column(name), rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_16_bits_follow_fp32(tmp_path, objective, dtype):
    job = Job(objective, steps=2)
    answer = trl_answer(job)
    words = arguments(tmp_path, job, SHARDED, "--no-shuffle", "--dtype", dtype, rows=answer.rows)
    if dtype == "fp16":
        config = json.loads((tmp_path / "ds_config.json").read_text())
        (tmp_path / "ds_config.json").write_text(json.dumps(config | {"fp16": {"initial_scale_power": 8}}))
    run = Run(tmp_path / "out", shoal(*words))
    assert_same_metrics(run, answer.trajectory, tolerance=8 * torch.finfo(torch.bfloat16).eps)
    assert run.metrics[0]["reward_margin"] == 0


RESUMED = {
    "full": {},
    "lora": {"flags": NEW_LORA},
    "qlora": {"flags": [*NEW_LORA, "--quantize", "int8"]},
    "adapter": {"flags": ["--quantize", "int8"]},
    "zenflow": {"offload": {"offload_optimizer": {"device": "cpu"}, "zenflow": ZENFLOW}},
}


@pytest.mark.parametrize(
    ("objective", "kind"),
    cases([(objective, kind) for objective in OBJECTIVES for kind in RESUMED], [("kto", "full")]),
)
def test_a_run_that_is_made_longer_keeps_its_reference(tmp_path, objective, kind):
    job = Job(objective)
    job = replace(job, adapter=tiny_adapter(job.model)) if kind == "adapter" else job

    def run(name, steps, *flags):
        flags = [*RESUMED[kind].get("flags", []), "--save-every", 1, *flags]
        return train(tmp_path / name, job, SHARDED, *flags, steps=steps, offload=RESUMED[kind].get("offload"))

    whole, first = run("whole", 5), run("parts", 1)
    second, third = run("parts", 3, "--resume"), run("parts", 5, "--resume")
    assert_identical(third, whole)
    assert third.column("eval_loss") == whole.column("eval_loss")
    assert "starting model in" not in third.stderr
    if "lora" not in kind:
        copies = 2 if objective == "kto" else 1
        assert f"scored {6 * copies} training" in first.stderr
        assert f"scored {5 * copies} training" in second.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_another_layout_resumes_a_run(tmp_path, objective):
    answer = trl_answer(Job(objective))
    flags = ["--no-shuffle", "--save-every", 1]
    train(tmp_path, Job(objective), Layout(3, 3), *flags, rows=answer.rows, steps=1)
    run = train(tmp_path, Job(objective), Layout(1, 2, tensor=2), *flags, "--resume", rows=answer.rows)
    assert_matches(run, answer.trajectory)


def test_resuming_refuses_another_reference_objective_or_a_forgotten_beta(tmp_path):
    job = Job("dpo")
    train(tmp_path, job, ONE_PROCESS, "--save-every", 1, steps=1)
    words = arguments(tmp_path, job, ONE_PROCESS, "--resume")

    def refusal(flag, *replacement):
        place = words.index(flag)
        return shoal(*words[:place], *replacement, *words[place + 2 :], exit_code=2)

    checkpoint = tmp_path / "out" / "checkpoints" / "step-1"
    assert "the model that the run started from" in refusal("--model", "--model", checkpoint)
    assert "objective is dpo, not kto" in refusal("--objective", "--objective", "kto")
    assert "started with --beta" in refusal("--beta")


def test_keep_best_and_the_figures_that_a_run_shows(tmp_path):
    job = Job("dpo")
    run = train(tmp_path, job, ONE_PROCESS, "--keep-best", "--no-shuffle")
    losses = run.column("eval_loss")
    best = run.metrics[losses.index(min(losses))]
    assert run.metrics[0]["loss"] == run.metrics[0]["initial_eval_loss"] == pytest.approx(math.log(2))
    assert f"of step {best['step']} to" in run.stderr
    card = (run.output / "README.md").read_text()
    assert "| Loss | Reward accuracy | Reward margin | Ranking accuracy |" in card
    assert f"| {best['eval_reward_accuracy']:.5g} | {best['eval_reward_margin']:.5g} |" in card
    assert f"reward margin {run.metrics[-1]['reward_margin']:.4f}" in run.stderr
    assert "perplexity" not in (card + run.stderr + json.dumps(run.metrics)).lower()

    rows = job.rows[:6]
    scored = sum(len(row["chosen"] + row["rejected"]) + 2 for row in rows)
    assert run.metrics[0]["supervised_tokens"] == scored
    assert run.metrics[0]["tokens"] == scored + sum(len(row["prompt"]) for row in rows)


@pytest.mark.exhaustive
def test_the_report_leads_with_the_rewards(open_page, tmp_path):
    run = train(tmp_path, Job("dpo"), ONE_PROCESS)
    with open_page((run.output / "report.html").as_uri()) as visit:
        lead, charts = visit.page.inner_text("#change"), visit.page.inner_text("#charts")
    assert f"reward margin {run.metrics[-1]['eval_reward_margin']:#.4g}" in lead
    assert "perplexity" not in lead
    assert "Reward accuracy" in charts


@pytest.mark.exhaustive
def test_ranking_accuracy_compares_the_models_own_probabilities(tmp_path):
    job = Job("dpo", steps=1)
    model, tokens = reference.load(job.model), json.loads((job.model / "tokenizer.json").read_text())
    ids = tokens["model"]["vocab"]

    @torch.no_grad()
    def log_prob(prompt, reply):
        row = torch.tensor([ids[token] for token in [*prompt, *reply, "<eos>"]])
        scores = model(input_ids=row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None])
        return scores[len(prompt) - 1 :].sum()

    right = [
        log_prob(row["prompt"], row["chosen"]) > log_prob(row["prompt"], row["rejected"])
        for row in job.eval_rows
    ]
    run = train(tmp_path, job, ONE_PROCESS)
    assert run.metrics[0]["initial_eval_ranking_accuracy"] == pytest.approx(float(sum(right)) / len(right))


def test_defaults_and_flags_that_do_not_apply(tmp_path):
    def run(objective, *flags, exit_code=2):
        data = write_rows(tmp_path / "rows.jsonl", rows_for(objective, 9, seed=0))
        paths = ["--model", Job(objective).model, "--data", data, "--output", tmp_path / "out"]
        return shoal("train", *paths, "--objective", objective, "--steps", 1, *flags, exit_code=exit_code)

    assert "--beta is for --objective dpo" in run("sft", "--beta", 0.1)
    assert "--desirable-weight is for --objective kto" in run("dpo", "--desirable-weight", 2)
    assert "--lora-dropout is for --objective sft" in run("dpo", "--lora-rank", 2, "--lora-dropout", 0.1)
    assert "--beta is 0, but" in run("dpo", "--beta", 0)
    assert "a step has one row" in run("kto")
    assert "or --seq-len 5 with" in run("dpo", "--batch-tokens", 10)
    said = run("kto", "--grad-accum", 2, exit_code=0)
    assert Run(tmp_path / "out", said).column("lr") == [1e-6]
    assert "default for kto" in said
    assert "beta 0.1" in said
    assert "--desirable-weight 0.5 would balance" in said


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_stops_the_reference(tmp_path, ranks):
    words = arguments(
        tmp_path, Job("dpo"), Layout(3, ranks), rows=rows_for("dpo", 30_000, seed=0), steps=5000
    )
    with subprocess.Popen([SHOAL, *map(str, words)], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Training to step") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
        assert process.wait(timeout=60) == 128 + signal.SIGINT, said
    assert "no step taken" in said
    assert "Reference: scored" not in said


def test_the_plan_counts_both_replies_of_a_pair():
    def tokens(*flags):
        words = [SHOAL, "plan", "--model", Job("dpo").model, "--seq-len", "50", "--json", *flags]
        return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)["micro_batch_tokens"]

    assert (tokens(), tokens("--objective", "kto"), tokens("--objective", "dpo")) == (50, 50, 100)
