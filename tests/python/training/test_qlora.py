"""`shoal train --quantize` trains as PEFT does on the dequantized base, and the result is served that way."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import reference
import torch
from conftest import SHOAL
from generations import random_ids
from reference import Job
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
    assert_same_metrics,
    cases,
    on,
    shoal,
    train,
)
from servers import NAME, serving
from tiny_models import FAMILIES, ragged_rows, read_weights, sizes, tiny_model, write_rows
from user_jobs import model_with_tokenizer, run_job

from bench.generation import generate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*missing adapter keys")

PROMPTS = [random_ids(length, seed=length) for length in (3, 41)]
LORA = ("--lora-rank", 3, "--lora-alpha", 5)
INT4 = (*LORA, "--quantize", "int4")
# The tiny models' widths are awkward, so the ranks cut the inputs in the middle of groups.
SPLIT = Layout(3, 2, tensor=2)
BF16 = {"bf16": {"enabled": True}}


@dataclass
class Case:
    job: Job
    flags: tuple
    for_peft: Job  # The same job on the dequantized base, from the same new adapter.

    def train(self, scratch, layout, *flags, **options):
        return train(scratch, self.job, layout, *self.flags, *flags, **options)

    def check(self, scratch, layout, *flags, **options):
        run = self.train(scratch, layout, *flags, **options)
        assert_matches(run, reference.train(self.for_peft))
        return run

    def oracle(self, run):
        return reference.load(self.for_peft.model, run.output).eval()

    def check_serving(self, run, *flags):
        """The plain forms round no tokens, so only the weights could differ."""
        with pytest.MonkeyPatch.context() as context:
            context.setenv("SHOAL_KERNELS", "plain")
            assert_generates_as(self.oracle(run), run.output, PROMPTS, *flags)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    known = {}

    def make(family, flags=INT4):
        if (family, flags) not in known:
            scratch, job = tmp_path_factory.mktemp("qlora"), Job(tiny_model(family), steps=3)
            start = train(scratch, replace(job, steps=0), ONE_PROCESS, *flags).output
            shoal("export", start, scratch / "base")  # A new adapter changes nothing.
            known[family, flags] = Case(job, flags, replace(job, model=scratch / "base", adapter=start))
        return known[family, flags]

    return make


@pytest.mark.parametrize(
    ("family", "kind"),
    cases(
        [(family, kind) for family in ("llama_biased", "gpt2", "gpt_oss") for kind in ("int8", "int4")],
        [("llama_biased", "int4")],
    ),
)
def test_the_base_has_the_values_that_generate_gives_it(case_of, monkeypatch, family, kind):
    case = case_of(family, (*LORA, "--quantize", kind))
    monkeypatch.setenv("SHOAL_KERNELS", "plain")
    assert_generates_as(reference.load(case.for_peft.model), case.job.model, PROMPTS, "--quantize", kind)


LAYOUTS = [ONE_PROCESS, *EVERY_STAGE, Layout(1, 3, accumulate=True, tensor=3), Layout(2, 4, tensor=2)]


@on(LAYOUTS, [Layout(1, 3, accumulate=True, tensor=3)])
def test_every_layout_trains_as_peft_does(case_of, tmp_path, layout):
    case_of("llama_biased").check(tmp_path, layout, *["--activation-checkpointing"] * layout.accumulate)


@pytest.mark.parametrize("family", cases(FAMILIES, []))
def test_every_family_is_served_as_it_was_trained(case_of, tmp_path, family):
    case = case_of(family)
    case.check_serving(case.check(tmp_path, SPLIT), "--tensor-parallel", 2)


@pytest.mark.parametrize(
    ("family", "options"),
    cases(
        [
            ("llama_tied", "--lora-targets o_proj,down_proj --lora-train-full lm_head,k_proj"),
            ("llama_tied", "--lora-targets q_proj,embed_tokens,lm_head"),
            ("qwen2_moe", "--lora-target-parameters experts.gate_up_proj,experts.down_proj"),
        ],
        [("llama_tied", "--lora-targets o_proj,down_proj --lora-train-full lm_head,k_proj")],
    ),
)
def test_what_the_adapter_changes_is_served_and_exported_as_trained(case_of, tmp_path, family, options):
    case = case_of(family, (*INT4, *options.split()))
    run = case.check(tmp_path, SHARDED)
    case.check_serving(run)
    shoal("export", run.output, tmp_path / "merged")
    assert_generates_as(case.oracle(run), tmp_path / "merged", PROMPTS)


@pytest.mark.parametrize("family", cases(["llama_biased", "gpt2", "deepseek_v3"], []))
def test_dora_takes_its_norms_from_the_codes(case_of, tmp_path, family):
    case = case_of(family, (*INT4, "--lora-dora", "--lora-dropout", 0.2))
    case = replace(case, for_peft=replace(case.for_peft, model=case_of(family).for_peft.model, noisy=True))
    start = reference.load(case.for_peft.model, case.for_peft.adapter)
    assert_generates_as(start, case.for_peft.model, PROMPTS)  # A new adapter changes nothing.
    run = case.check(tmp_path, SPLIT)
    case.check_serving(run, "--tensor-parallel", 2)
    shoal("export", run.output, tmp_path / "merged")
    assert_generates_as(case.oracle(run), tmp_path / "merged", PROMPTS)


@pytest.mark.parametrize("family", cases(["llama_biased", "qwen2_moe", "gpt_oss"], ["llama_biased"]))
def test_a_gpu_trains_with_everything_offloaded(case_of, tmp_path, family):
    disk = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    offload = {"offload_optimizer": disk, "offload_param": {"device": "cpu"}}
    case_of(family).check(tmp_path, SHARDED, offload=offload, env=ON_A_DEVICE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("env", [{}, {"SHOAL_KERNELS": "plain"}, ON_A_DEVICE], ids=str)
@pytest.mark.parametrize("config", [BF16, {"fp16": {"enabled": True, "initial_scale_power": 6}}], ids=str)
def test_16_bit_training_stays_close(case_of, tmp_path, config, env):
    case = case_of("llama_biased")
    run = case.train(tmp_path, SPLIT, config=config, env=env)
    assert_same_metrics(run, reference.train(case.for_peft), tolerance=5e-2)


def test_resuming_is_exact_and_needs_the_flag(tmp_path):
    job = Job(tiny_model("llama_biased"), steps=3, eval_rows=ragged_rows(3, seed=1))
    whole = train(tmp_path, job, SHARDED, *INT4, "--keep-best", config=BF16)
    first = train(
        tmp_path, replace(job, steps=2), SHARDED, *INT4, "--keep-best", "--save-every", 2, config=BF16
    )
    again = {"output": first.output, "config": BF16}
    refused = train(tmp_path, job, SHARDED, *LORA, "--keep-best", "--resume", exit_code=2, **again)
    assert "started with --quantize" in refused.stderr
    assert_identical(train(tmp_path, job, SHARDED, *INT4, "--keep-best", "--resume", **again), whole)


def test_an_adapter_remembers_its_base_unless_told_otherwise(case_of, tmp_path):
    case = case_of("llama_biased")
    base, adapter = case.job.model, case.for_peft.adapter  # It is new, and so changes nothing.

    def replies(model, *flags):
        return generate(model, PROMPTS, 4, *flags).replies

    assert replies(adapter) == replies(base, "--quantize", "int4") != replies(base)
    assert replies(adapter, "--quantize", "none") == replies(base)

    rows = write_rows(tmp_path / "rows.jsonl", ragged_rows(3))
    evaluate = [SHOAL, "eval", "--data", rows, "--model"]
    assert subprocess.check_output([*evaluate, adapter]) == subprocess.check_output(
        [*evaluate, base, "--quantize", "int4"]
    )

    further = replace(case.job, adapter=adapter)
    assert_matches(train(tmp_path, further, ONE_PROCESS), reference.train(case.for_peft))
    dense = train(tmp_path, further, ONE_PROCESS, "--quantize", "none")
    assert_matches(dense, reference.train(further))
    assert "is not one" in shoal("export", dense.output, tmp_path / "no", "--original-base", exit_code=2)

    shoal("export", adapter, tmp_path / "merged", "--original-base")
    assert_same_bits(read_weights(tmp_path / "merged"), read_weights(base))


@pytest.fixture(scope="module")
def over_text(tmp_path_factory):
    """A base with a tokenizer, and a new adapter over it in int4."""
    job = Job(model_with_tokenizer(), steps=0)
    return job.model, train(tmp_path_factory.mktemp("text"), job, ONE_PROCESS, *INT4).output


def test_the_server_holds_the_base_as_the_adapter_remembers(over_text):
    base, adapter = over_text
    asked = {"prompt": PROMPTS[1], "max_tokens": 4, "temperature": 0, "logprobs": 0}
    with serving(adapter) as server:
        served = server.ask("/v1/completions", {"model": NAME, **asked})[1]["choices"][0]["logprobs"]
    rounded, dense = (
        generate(base, PROMPTS[1:], 4, "--quantize", kind).replies[0] for kind in ("int4", "none")
    )
    assert served["token_logprobs"] == pytest.approx(rounded.logprobs, abs=1e-6)
    assert served["token_logprobs"] != pytest.approx(dense.logprobs, abs=1e-3)


@pytest.mark.exhaustive
def test_so_does_pythons_pipeline(over_text, tmp_path):
    script = """if True:
        import sys, mii
        base, adapter = sys.argv[1:]
        def reply(model, **options):
            pipe = mii.pipeline(model, dtype="fp32", **options)
            return str(pipe("A shoal of", max_new_tokens=24, do_sample=False, ignore_eos=True)[0])
        assert reply(adapter) == reply(base, quantize="int4") != reply(base)
        assert reply(adapter, quantize="none") == reply(base)
    """
    run_job(tmp_path, sys.executable, "-c", script, *over_text)


def test_a_quantized_base_without_an_adapter_is_refused(tmp_path):
    run = train(tmp_path, Job(tiny_model("llama_biased")), ONE_PROCESS, "--quantize", "int8", exit_code=2)
    assert "add --lora-rank" in run.stderr and not run.output.exists()


def test_the_plan_counts_the_codes_on_every_rank():
    model = tiny_model("llama_tied", **sizes(64, 2, 2, 96))

    def plan(*flags):
        command = [SHOAL, "plan", "--model", model, "--device", "cpu", "--seq-len", 64, "--json", *flags]
        return json.loads(subprocess.check_output([*map(str, command), "--ranks=2", "--zero-stage=3"]))

    bits = {"embed_tokens": 8.5, "q_proj": 8.5, "k_proj": 8.5, "v_proj": 8.5, "down_proj": 5.5}
    matrices = {name: torch.numel(one) for name, one in read_weights(model).items() if one.ndim == 2}
    codes = sum(size / 8 * bits.get(name.split(".")[-2], 4.75) for name, size in matrices.items())
    dense, quantized = plan(*LORA), plan(*INT4)
    change = quantized["parts"]["weights"]["host_bytes"] - dense["parts"]["weights"]["host_bytes"]
    assert change == codes - 2 * sum(matrices.values()) / 2  # ZeRO shards only the bf16 base.
    assert quantized["parameters"] == dense["parameters"]
    assert "--quantize" in plan(*INT4, "--host-memory", "4GB")["flags"]
