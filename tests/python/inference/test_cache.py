"""Freeing blocks behind a window, and starting from a saved recurrent state, change no bit of a reply."""

import pytest
from generations import random_ids
from runs import cases
from tiny_models import tiny_model

from bench.generation import generate

SYSTEM = random_ids(50, seed=0)
# Five prompts with a common start, two more samples of the last, and one that has nothing in common.
QUESTIONS = [SYSTEM + random_ids(length, seed=length) for length in (45, 11, 30, 3, 60)]
PROMPTS = [*QUESTIONS, QUESTIONS[-1], QUESTIONS[-1], random_ids(40, seed=1)]
NEW_TOKENS = 40


def model_of(family, **overrides):
    return tiny_model(family, max_position_embeddings=400, **overrides)


@pytest.mark.parametrize(
    ("family", "ranks"),
    cases(
        [(family, ranks) for family in ("gpt_oss", "gemma4_text", "qwen3_next") for ranks in (1, 3)],
        usual=[("gpt_oss", 1), ("qwen3_next", 1)],
    ),
)
def test_preemption_and_shared_prefixes_give_the_solo_bits(family, ranks):
    def run(prompts, *flags):
        layout = ("--dtype", "bf16", "--tensor-parallel", ranks)
        return generate(model_of(family), prompts, NEW_TOKENS, *layout, *flags)

    solo = {prompt: run([prompt]).replies[0] for prompt in set(map(tuple, PROMPTS))}
    for budget in (23, 200):
        crowded = run(PROMPTS, "--kv-cache-tokens", 272, "--max-batch-tokens", budget, "--draft-tokens", 2)
        assert crowded.replies == [solo[tuple(prompt)] for prompt in PROMPTS]
        assert crowded.stats["preemptions"] > 0

    roomy = run(PROMPTS)
    assert roomy.replies == crowded.replies
    # Three whole blocks of the system prompt from the third request on, and six blocks for each other sample.
    assert roomy.stats["shared_tokens"] >= 3 * 48 + 2 * 96
    assert roomy.stats["prompt_tokens"] + roomy.stats["shared_tokens"] == sum(map(len, PROMPTS))


@pytest.mark.parametrize(("family", "layers"), [("gpt_oss", 2), ("qwen3_next", 3)])
def test_only_the_one_full_attention_layer_takes_more_cache_for_a_longer_sequence(family, layers):
    def growth(model):
        flags = ("--max-batch-tokens", 16)
        short, long = (generate(model, [random_ids(n, seed=n)], 1, *flags).stats for n in (64, 320))
        return long["peak_cache_bytes"] - short["peak_cache_bytes"]

    all_full = model_of(family, layer_types=["full_attention"] * layers)
    assert growth(all_full) == layers * growth(model_of(family)) > 0
