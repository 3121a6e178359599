"""A model from the hub, as its authors saved it."""

import pytest
import reference
import tokenizers
from conftest import hub_model
from reference import Job
from runs import Layout, assert_same_metrics, train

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
