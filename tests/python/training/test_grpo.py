"""GRPO against TRL's GRPOTrainer, which replays the samples that the reward program has recorded."""

import functools
import json
import random
import shlex
import shutil
import signal
import statistics
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from conftest import ROOT
from reference import Trajectory
from runs import (
    ON_A_DEVICE,
    ONE_PROCESS,
    Layout,
    Run,
    assert_identical,
    assert_same_change,
    cases,
    shoal,
)
from small_runs import ENDLESS, training
from test_completions import has_another_form
from tiny_models import FAMILIES, open_model, read_weights, tiny_adapter, tiny_model, write_rows
from tokenizers import Tokenizer, decoders, models

GENERATIONS, MAX_NEW_TOKENS, TEMPERATURE, PROMPTS, STEPS, RATE = 3, 19, 0.8, 2, 4, 0.01
LETTERS = string.printable[:95]
END_TOKENS = [96, 3, 60, 70, 80]  # The tokenizer's own, and those of generation_config.json.
LORA = ("--lora-rank", 3, "--lora-alpha", 5)

# A weight of 0 gives all samples the same reward: one group of the second step, and both of the third.
ROWS = [
    {"prompt": "".join(random.Random(length).choices(LETTERS, k=length)), "weight": weight}
    for length, weight in zip([37, 1, 16, 17, 5, 22, 33, 9], [1, 2, 0, 1, 0, 0, -1, 3], strict=True)
]

_store = tempfile.TemporaryDirectory(prefix="shoal-grpo-")


@functools.cache
def model_of(family):
    """It has a token for each letter, and a generation_config.json that would make all samples equal."""
    folder = shutil.copytree(tiny_model(family), Path(_store.name, family))
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<pad>", "</s>"])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>"
    )
    wrapped.save_pretrained(folder)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "eos_token_id": END_TOKENS[1:]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def arguments(
    folder,
    *flags,
    family="llama_tied",
    layout=ONE_PROCESS,
    steps=STEPS,
    dies_after=(),
    config=None,
    rows=ROWS,
):
    """A step takes PROMPTS prompts, or one for each data-parallel rank if that is more."""
    folder.mkdir(exist_ok=True)
    adamw = {"lr": RATE, "betas": [0.9, 0.999], "eps": 1e-5, "weight_decay": 0}
    sections = layout.config(max(PROMPTS, layout.ranks // layout.tensor))
    sections |= {"optimizer": {"type": "AdamW", "params": adamw}, "gradient_clipping": 1.0}
    (folder / "ds_config.json").write_text(json.dumps(sections | (config or {})))
    program = [
        sys.executable,
        "-S",
        ROOT / "tests/python/recording_reward.py",
        folder / "samples.jsonl",
        *dies_after,
    ]
    words = ["train", "--objective", "grpo", "--model", model_of(family), "--output", folder / "out"]
    words += ["--data", write_rows(folder / "rows.jsonl", rows), "--config", folder / "ds_config.json"]
    words += ["--generations", GENERATIONS, "--max-new-tokens", MAX_NEW_TOKENS, "--temperature", TEMPERATURE]
    words += ["--reward", shlex.join(map(str, program)), "--ranks", layout.ranks, "--steps", steps]
    return [str(word) for word in (*words, "--no-shuffle", *flags)]


def train(folder, *flags, env=None, exit_code=0, **options):
    return Run(folder / "out", shoal(*arguments(folder, *flags, **options), env=env, exit_code=exit_code))


def samples_of(run):
    return [json.loads(line) for line in (run.output.parent / "samples.jsonl").read_text().splitlines()]


def in_batches(samples, size):
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def replay_in_trl(scratch, run, beta, adapter=None):
    """Returns what GRPOTrainer does with the run's samples and rewards, and its logs."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    batches = iter(in_batches(samples_of(run), PROMPTS * GENERATIONS))
    folder, batch = model_of("llama_tied"), []

    class Replay(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            batch[:] = next(batches)
            return [sample["completion_ids"] for sample in batch], None, None

    def reward(prompts, completions, **_):
        assert prompts == [sample["prompt"] for sample in batch]
        assert completions == [sample["completion"] for sample in batch]
        return [sample["reward"] for sample in batch]

    model = open_model(folder)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    config = GRPOConfig(
        str(scratch),
        per_device_train_batch_size=PROMPTS * GENERATIONS,
        num_generations=GENERATIONS,
        max_completion_length=MAX_NEW_TOKENS,
        temperature=TEMPERATURE,
        beta=beta,
        max_steps=STEPS,
        learning_rate=RATE,
        adam_epsilon=1e-5,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    trainer = Replay(model, reward, config, Dataset.from_list(ROWS), processing_class=tokenizer)
    trainer.train()
    model.save_pretrained(scratch / "trained")
    logs = [log for log in trainer.state.log_history if "loss" in log]
    columns = ([log[name] for log in logs] for name in ("loss", "grad_norm"))
    return Trajectory(read_weights(adapter or folder), read_weights(scratch / "trained"), *columns), logs


def assert_same_update(run, expected):
    # The terms of the loss nearly cancel, so its error is not relative to it.
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    assert_same_change(run.weights, expected)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


TUNINGS = [(tuning, beta) for tuning in ("full", "new adapter", "saved adapter") for beta in (0, 0.3)]


@pytest.mark.parametrize(("tuning", "beta"), cases(TUNINGS, [("full", 0), ("new adapter", 0.3)]))
def test_the_update_is_that_of_trl(tmp_path, tuning, beta):
    adapter, flags = None, ()
    if tuning == "new adapter":
        adapter, flags = train(tmp_path / "start", *LORA, steps=0).output, LORA
    elif tuning == "saved adapter":
        adapter = tiny_adapter(model_of("llama_tied"))
        flags = ("--adapter", adapter)
    run = train(tmp_path / "run", *flags, "--beta", beta)
    expected, logs = replay_in_trl(tmp_path / "trl", run, beta, adapter)
    assert_same_update(run, expected)
    names = {"reward": "reward", "completion_length": "completions/mean_length"}
    for ours, theirs in (names | ({"kl": "kl"} if beta else {})).items():
        assert run.column(ours) == pytest.approx([log[theirs] for log in logs], rel=1e-4, abs=1e-6), ours
    assert run.column("logprob_gap") == [0] * STEPS
    assert (run.column("grad_norm")[2] == 0) == (beta == 0)


def test_samples_end_at_any_end_token_and_are_not_filtered(plain):
    steps = in_batches([sample["completion_ids"] for sample in samples_of(plain)], PROMPTS * GENERATIONS)
    for line, step in zip(plain.metrics, steps, strict=True):
        assert len({tuple(ids) for ids in step}) > PROMPTS
        for ids in step:
            assert not set(ids[:-1]) & set(END_TOKENS)
            assert len(ids) == MAX_NEW_TOKENS or ids[-1] in END_TOKENS
        assert line["truncated_share"] == pytest.approx(
            statistics.mean(ids[-1] not in END_TOKENS for ids in step)
        )
        assert line["supervised_tokens"] == sum(map(len, step))
    assert 0 < statistics.mean(plain.column("truncated_share")) < 1
    assert plain.column("constant_reward_share")[2] == 1


def test_each_seed_step_and_row_draws_anew_and_constant_rewards_are_reported(tmp_path, plain):
    """With a weight of 0 the model never changes, so only the random numbers set the groups apart."""
    batch = {"train_batch_size": 33, "train_micro_batch_size_per_gpu": 33}
    run = train(tmp_path, "--seed", 1, rows=[ROWS[0] | {"weight": 0}] * 33, config=batch, steps=2)
    samples = [sample["completion_ids"] for sample in samples_of(run) + samples_of(plain)[:GENERATIONS]]
    assert len(set(map(str, in_batches(samples, GENERATIONS)))) == 2 * 33 + 1
    assert "66 prompts, all samples got the same reward" in run.stderr
    assert "the same reward" not in plain.stderr


LAYOUTS = [
    Layout(0, 1, True),
    Layout(1, 2),
    Layout(2, 2),
    Layout(3, 2),
    Layout(1, 2, tensor=2),
    Layout(3, 4, tensor=2),
]


@pytest.mark.parametrize("layout", cases(LAYOUTS, [Layout(3, 2), Layout(1, 2, tensor=2)]), ids=str)
def test_the_layout_changes_no_sample(tmp_path, plain, layout):
    run = train(tmp_path, layout=layout)
    assert samples_of(run) == samples_of(plain)
    assert_same_update(run, plain.trajectory(read_weights(model_of("llama_tied"))))


@pytest.mark.parametrize("tuning", cases(["full", "lora"], []))
def test_a_rank_may_get_no_prompt(tmp_path, tuning):
    """The epoch's last step has two prompts for three ranks."""
    flags = ("--beta", 0.3, *(LORA if tuning == "lora" else ()))
    batch = {"train_batch_size": 3, "train_micro_batch_size_per_gpu": 3}
    alone = train(tmp_path / "alone", *flags, config=batch)
    three = train(tmp_path / "three", *flags, layout=Layout(3, 3))
    assert samples_of(three) == samples_of(alone)
    for name in ("loss", "grad_norm", "kl"):
        assert three.column(name) == pytest.approx(alone.column(name), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("family", cases(FAMILIES, []))
def test_the_sampler_agrees_with_the_trainer(tmp_path, family):
    run = train(tmp_path, family=family, steps=2)
    assert max(run.column("logprob_gap")) <= (1e-4 if has_another_form(family) else 0)
    assert min(run.column("grad_norm")) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags", [(), LORA, (*LORA, "--quantize", "int8"), (*LORA, "--lora-train-full", "lm_head")]
)
@pytest.mark.parametrize("env", [{}, ON_A_DEVICE], ids=["cpu", "device"])
def test_the_reference_starts_as_the_policy_in_16_bits(tmp_path, flags, env):
    run = train(tmp_path, *flags, "--beta", 0.1, config={"bf16": {"enabled": True}}, steps=2, env=env)
    first, second = run.column("kl")
    # Only the CPU promises the same bits in batches of any shape.
    assert first <= (1e-12 if env else 0) and second > 1e-6
    assert max(run.column("logprob_gap")) <= (0.3 if env else 0)


@pytest.mark.parametrize("tuning", cases(["full", "lora"], ["full"]))
def test_a_reward_that_dies_leaves_a_checkpoint_that_resumes_exactly(tmp_path, tuning):
    flags, layout = ("--beta", 0.3, *(LORA if tuning == "lora" else ())), Layout(2, 2)
    dies_after = [2 * PROMPTS * GENERATIONS + 1]
    failed = train(tmp_path / "run", *flags, layout=layout, dies_after=dies_after, exit_code=1)
    assert "sample 2 of" in failed.stderr and "line 5" in failed.stderr
    assert [folder.name for folder in (failed.output / "checkpoints").glob("step-*")] == ["step-2"]
    resumed = train(tmp_path / "run", *flags, "--resume", layout=layout)
    assert_identical(resumed, train(tmp_path / "whole", *flags, layout=layout))


@pytest.mark.exhaustive
def test_a_signal_leaves_a_checkpoint_that_resumes_exactly(tmp_path):
    with training(arguments(tmp_path / "run", steps=ENDLESS, layout=Layout(3, 2))) as process:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGINT
    steps = len(Run(tmp_path / "run" / "out", "").metrics) + 2
    resumed = train(tmp_path / "run", "--resume", steps=steps, layout=Layout(3, 2))
    assert_identical(resumed, train(tmp_path / "whole", steps=steps, layout=Layout(3, 2)))


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    rows = write_rows(folder / "eval.jsonl", [{"prompt": "<b>held</b> out", "weight": 5}])
    return train(folder, "--eval-data", rows, "--eval-every", 1, "--keep-best")


def test_evaluation_gives_the_mean_reward_and_keeps_the_highest(tmp_path, evaluated, plain):
    held_out = [sample["reward"] for sample in samples_of(evaluated) if sample["weight"] == 5]
    means = [statistics.mean(rewards) for rewards in in_batches(held_out, GENERATIONS)]
    assert [evaluated.metrics[0]["initial_eval_reward"], *evaluated.column("eval_reward")] == pytest.approx(
        means
    )
    assert evaluated.column("grad_norm") == plain.column("grad_norm")
    best = means.index(max(means))
    assert len(set(means)) > 1 and f"model of step {best} " in evaluated.stderr
    kept = train(tmp_path, steps=best).weights
    assert all(torch.equal(evaluated.weights[name], kept[name]) for name in kept)


def test_the_report_leads_with_the_reward_and_shows_samples(evaluated, open_page):
    last_step = [sample for sample in samples_of(evaluated) if sample["weight"] != 5][
        -PROMPTS * GENERATIONS :
    ]
    with open_page((evaluated.output / "report.html").as_uri()) as visit:
        assert visit.page.inner_text("#verdict").startswith("Evaluation reward")
        assert visit.page.locator("#lead-chart [data-field=eval_reward]").count() == 1
        assert visit.page.locator("[data-field=completion_length]").count() == 1
        shown = visit.page.locator("#samples pre").all_text_contents()
    best = max(last_step[:GENERATIONS], key=lambda sample: sample["reward"])
    assert shown[:2] == [best["prompt"], best["completion"]]
    assert "samples" not in evaluated.metrics[-1]
    assert "| Reward |" in (evaluated.output / "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a reward"),
        (["--reward-regex", "a", "--generations", 1], "2 or more"),
        (["--reward-regex", "a", "--temperature", 0], "above 0"),
        (["--reward-regex", "a", "--beta", -1], "0 or more"),
        (["--reward-regex", "a", "--batch-tokens", 100], "--micro-batch"),
        (["--reward-regex", "a", "--reward-timeout", 5], "the program of --reward"),
        (["--reward-exact", "answer", "--max-new-tokens", 5], "line 1"),
    ],
)
def test_bad_input_is_refused(tmp_path, flags, message):
    job = ["--model", model_of("llama_tied"), "--data", write_rows(tmp_path / "rows.jsonl", ROWS)]
    stderr = shoal("train", "--objective", "grpo", *job, "--output", tmp_path / "out", *flags, exit_code=2)
    assert message in stderr


def test_from_python_a_reward_is_a_function(tmp_path, monkeypatch):
    import shoal as package

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # It needs no file.
    rewards = []

    def reward(sample):
        if len(rewards) == 2 * GENERATIONS:
            raise KeyError("no more")
        rewards.append(sample["weight"] * len(sample["completion_ids"]) + len(rewards))
        return rewards[-1]

    job = {"model": model_of("llama_tied"), "data": write_rows(tmp_path / "rows.jsonl", ROWS), "steps": 3}
    job |= {"objective": "grpo", "generations": GENERATIONS, "max_new_tokens": 5, "no_shuffle": True}
    with pytest.raises(KeyError, match="no more"):
        package.train(reward=reward, output=tmp_path / "out", **job)
    package.train(reward=lambda sample: 7, output=tmp_path / "out", resume=True, overwrite=False, **job)
    means = [statistics.mean(step) for step in in_batches(rewards, GENERATIONS)]
    assert Run(tmp_path / "out", "").column("reward") == pytest.approx([*means, 7])
    with pytest.raises(ValueError, match="status 2"):
        package.train(reward=reward, output=tmp_path / "other", temperature=0, **job)
    with pytest.raises(ValueError, match="no flag --shuffle"):
        package.train(reward=reward, output=tmp_path / "other", shuffle=False, **job)
    with pytest.raises(ValueError, match="reward returned nan"):
        package.train(reward=lambda sample: float("nan"), output=tmp_path / "other", **job)


@pytest.mark.exhaustive
def test_a_run_saves_and_ends_when_its_script_is_killed(tmp_path):
    flags = {"model": str(model_of("llama_tied")), "data": str(write_rows(tmp_path / "rows.jsonl", ROWS))}
    flags |= {"objective": "grpo", "reward_regex": "a", "max_new_tokens": 5, "steps": ENDLESS}
    code = f"import shoal; shoal.train(output={str(tmp_path / 'out')!r}, **{flags!r})"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as script:
        assert any(line.startswith("step ") for line in script.stderr)
        script.kill()
        script.communicate(timeout=60)  # The run holds the pipe open for as long as it lives.
    assert list((tmp_path / "out" / "checkpoints").glob("step-*"))
