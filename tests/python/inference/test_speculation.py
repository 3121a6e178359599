"""Speculation changes no bit of a reply. Drafts have a fixed length here, so that timing decides nothing."""

import json

import pytest
from generations import generate, random_ids, run, with_defaults
from runs import cases
from servers import NAME, serving
from tiny_models import FAMILIES, tiny_adapter, tiny_model
from tiny_tokenizers import FAMILIES as TOKENIZERS

LONG = {"max_position_embeddings": 400}
# Some sequences cross these lengths while they decode, and some start beyond them.
ROPES = {
    "dynamic": {
        "max_position_embeddings": 50,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 3.0},
    },
    "longrope": {
        **LONG,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 300.0,
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0],
            "long_factor": [1.2, 1.9, 2.7, 3.5, 4.4],
            "original_max_position_embeddings": 50,
        },
    },
}
# A bias leaves a random model few tokens to choose from, so that prompt lookup is often right.
FEW_TOKENS = {"logit_bias": {"5": 30, "6": 30, "7": 30}}
SETTINGS = [
    {},
    FEW_TOKENS,
    {"seed": 1, "temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.3},
    {"seed": 2, "temperature": 2.0, "frequency_penalty": 0.1, **FEW_TOKENS},
    {"seed": 3, "temperature": 1.0, "eos_token_id": [7], "min_new_tokens": 25, **FEW_TOKENS},
    {"no_repeat_ngram_size": 4, "forced_eos_token_id": 9, **FEW_TOKENS},
]
ROWS = [
    {"input_ids": random_ids(length, seed=0), "max_new_tokens": 40, "eos_token_id": []} | settings
    for length, settings in zip((60, 33, 15, 47, 1, 20), SETTINGS, strict=True)
]
CROWDED = ("--kv-cache-tokens", 176, "--max-batch-tokens", 23)


def model_of(name):
    if name == "adapter":
        return tiny_adapter(tiny_model("qwen2", **LONG))
    return tiny_model("llama_tied", **ROPES[name]) if name in ROPES else tiny_model(name, **LONG)


@pytest.fixture
def answer(tmp_path):
    """The replies and the statistics."""

    def answer(model, speculate, *flags, rows=ROWS):
        stats = tmp_path / "stats.json"
        replies = generate(
            model, rows, "--top-logprobs", 2, "--stats", stats, "--speculate", speculate, *flags
        )
        return replies, json.loads(stats.read_text())

    return answer


@pytest.mark.parametrize(
    ("name", "ranks"),
    cases(
        [(name, 1) for name in (*FAMILIES, *ROPES, "adapter")] + [("gpt_oss", 3), ("qwen3_next", 2)],
        usual=[("qwen3_next", 2), ("dynamic", 1)],
    ),
)
def test_drafts_change_no_bit(answer, name, ranks):
    model, layout = model_of(name), ("--dtype", "bf16", "--tensor-parallel", ranks)
    expected, plain = answer(model, "off", *layout)
    assert plain["drafted_tokens"] == 0

    replies, seen = answer(model, "ngram", "--draft-tokens", 5, *CROWDED, *layout)
    assert replies == expected
    assert 0 < seen["accepted_tokens"] < seen["drafted_tokens"] and seen["preemptions"] > 0

    # The draft is the model itself in int8, which is mostly right.
    replies, seen = answer(model, model, "--draft-tokens", 3, *layout)
    assert replies == expected
    assert seen["accepted_tokens"] > seen["drafted_tokens"] / 3
    assert seen["weight_bytes"] > plain["weight_bytes"]


def test_a_draft_of_another_family_and_drafts_that_adapt_change_no_bit(answer):
    model, draft = model_of("gpt_oss"), model_of("qwen3_next")
    expected, _ = answer(model, "off")
    replies, seen = answer(model, draft, "--draft-tokens", 4, *CROWDED)
    assert replies == expected and 0 < seen["accepted_tokens"] < seen["drafted_tokens"]
    assert answer(model, draft)[0] == expected


@pytest.mark.parametrize("name", cases(["gpt_oss", "qwen3_next"], usual=["qwen3_next"]))
def test_a_draft_model_samples_with_the_same_random_numbers(answer, name):
    # At this temperature all tokens are about as likely, so other numbers would give one guess in a hundred.
    rows = [{"input_ids": [3], "max_new_tokens": 81, "seed": 4, "temperature": 100.0, "top_k": 0}]
    _, seen = answer(model_of(name), model_of(name), "--draft-tokens", 4, "--ignore-eos", rows=rows)
    assert seen["accepted_tokens"] > 0.8 * seen["drafted_tokens"]
    assert seen["passes"] + seen["accepted_tokens"] == 81


def test_only_the_kernels_draft_by_default_and_the_plain_forms_can(answer, monkeypatch):
    model, flags = model_of("qwen3_next"), ("--draft-tokens", 3)
    expected = generate(model, ROWS[:2], *flags)
    monkeypatch.setenv("SHOAL_KERNELS", "plain")
    assert "--draft-tokens needs --speculate" in run(model, "--prompt", "a", *flags, exit_code=2)[1]
    replies, seen = answer(model, "ngram", *flags, rows=ROWS[:2])
    assert 0 < seen["accepted_tokens"] < seen["drafted_tokens"]
    for reply, other in zip(replies, expected, strict=True):
        assert reply["token_ids"] == other["token_ids"]
        assert reply["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4)


@pytest.fixture
def talker(tmp_path):
    def talker(family, size):
        folder = with_defaults(tiny_model("llama_biased", vocab_size=size), tmp_path / f"{family}-{size}")
        (folder / "tokenizer.json").write_text(json.dumps(TOKENIZERS[family]()))
        return folder

    return talker


def test_drafts_change_no_bit_under_a_schema_or_with_stop_strings(answer, talker):
    model = talker("qwen", 1501)
    schema = {"type": "array", "items": {"enum": ["herring", "sprat"]}, "minItems": 5}
    rows = [
        {"prompt": "Fish:", "json_schema": schema, "max_new_tokens": 90, "seed": 1, "temperature": 1.0},
        {"prompt": "Fish:", "json_schema": schema, "max_new_tokens": 90},
        {"prompt": "a", "stop_strings": ["&&'", "'(("], "seed": 2, "temperature": 9.0, **FEW_TOKENS},
    ]
    expected, _ = answer(model, "off", rows=rows)
    for speculate in ("ngram", model):
        replies, seen = answer(model, speculate, "--draft-tokens", 6, rows=rows)
        assert replies == expected and 0 < seen["accepted_tokens"] < seen["drafted_tokens"]


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
def test_the_server_streams_every_token_and_counts_drafts(answer, talker):
    model, settings = talker("qwen", 1501), {"seed": 5, "temperature": 2.0, **FEW_TOKENS}
    (expected,), _ = answer(model, "off", rows=[{"input_ids": [3], "max_new_tokens": 50, **settings}])
    with serving(model, "--draft-tokens", 4) as server:
        stream = server.client.completions.create(
            model=NAME, prompt=[3], max_tokens=50, logprobs=0, stream=True, **settings
        )
        chunks = [chunk.choices[0] for chunk in stream]
        seen = server.metrics()
    assert "".join(chunk.text for chunk in chunks) == expected["generated_text"]
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == expected["logprobs"]
    assert 0 < seen["accepted_tokens_total"] < seen["drafted_tokens_total"]
    assert seen["generation_tokens_total"] == 50


def test_a_draft_model_needs_the_same_tokens_but_not_the_same_padding(answer, talker, tmp_path):
    def refusal(model, draft):
        return run(model, "--prompt", "a", "--speculate", draft, exit_code=2)[1]

    model, narrower = talker("qwen", 1501), talker("qwen", 1200)
    assert "vocabulary differs: token" in refusal(model, talker("llama2", 1501))
    assert "has 97 tokens, but the main model's has 1501" in refusal(model, model_of("gpt_oss"))
    assert "--speculate takes ngram, off or a draft model" in refusal(model, tmp_path / "missing")

    rows = [{"input_ids": [1499, 4], "max_new_tokens": 20, "seed": 0, "temperature": 1.0}]
    replies, seen = answer(model, narrower, "--draft-tokens", 2, rows=rows)
    assert replies == answer(model, "off", rows=rows)[0] and seen["drafted_tokens"] > 0
