"""A model from the hub, as its authors saved it."""

import json
import random
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import reference
import tokenizers
import transformers
from conftest import ROOT, hub_model
from reference import Job, optimizer
from runs import Layout, assert_same_metrics, shoal, train
from tiny_models import write_rows

TEXTS = [
    "Herring swim in shoals, and turn as one when a seal comes near.",
    "def add(a, b):\n    return a + b",
]


@pytest.fixture
def smollm2():
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_first_step_of_smollm2_matches_transformers(tmp_path, smollm2):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    rows = [{"input_ids": tokenizer.encode(text).ids} for text in TEXTS]
    job = Job(smollm2, rows=rows, batch=2, steps=1)
    uncached = reference.train.__wrapped__  # The cache would hold a gigabyte until the tests end.
    assert_same_metrics(train(tmp_path, job, Layout(3, 2)), uncached(job))


@pytest.mark.parametrize("flags", [["--lr", 3e-4], ["--lr", 2e-3, "--lora-rank", 16]], ids=["full", "lora"])
@pytest.mark.heavy
@pytest.mark.unsanitized
def test_smollm2_repeats_the_answers_it_was_taught(tmp_path, smollm2, flags):
    rows = [json.loads(line) for line in (ROOT / "examples" / "chat.jsonl").read_text().splitlines()[:2]]
    data, output = write_rows(tmp_path / "chat.jsonl", rows), tmp_path / "out"
    layout = ["--ranks", 2, "--zero-stage", 3, "--steps", 12]
    shoal("train", "--model", smollm2, "--data", data, "--output", output, *layout, *flags)
    model = reference.load(smollm2, output) if "--lora-rank" in flags else reference.load(output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    for *question, answer in (row["messages"] for row in rows):
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=30, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        assert tokenizer.decode(reply) == answer["content"] + tokenizer.eos_token


@pytest.mark.heavy
def test_zenflow_learns_nearly_as_well_as_adamw(tmp_path, smollm2):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    ids = tokenizer.encode("\n\n".join(paragraphs)).ids
    rows = [{"input_ids": ids[at : at + 64]} for at in range(0, len(ids) - 64, 64)]
    random.Random(0).shuffle(rows)
    job = Job(
        smollm2, optimizer("AdamW", lr=5e-5), rows[:200], batch=2, steps=100, clipping=1, eval_rows=rows[-32:]
    )
    zenflow = {"update_interval": 4, "overlap_step": True}
    first, adamw, ours = (
        train(tmp_path, variant, Layout(2, 1), timeout=1800).metrics[-1]["eval_loss"]
        for variant in (replace(job, steps=1), job, replace(job, zenflow=zenflow))
    )
    print(f"held-out loss: {first:.4f} after one step; {adamw:.4f} with AdamW, {ours:.4f} with ZenFlow")
    assert ours < 1.03 * adamw < first
