"""`shoal serve --lora-modules`: in a mixed batch, each adapter answers as a server of its own would."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import torch
from generations import TEMPLATE, generate, random_ids
from runs import ON_A_DEVICE, cases, shoal
from safetensors.torch import save_file
from servers import NAME, serving
from tiny_models import FAMILIES, ragged_rows, read_weights, tiny_adapter, tiny_model, write_rows
from tiny_tokenizers import FAMILIES as TOKENIZERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# The longer prompt fills cache blocks, which the models would share if they could.
REQUESTS = [
    (COMPLETIONS, {"prompt": random_ids(length, length), "max_tokens": 9, "logprobs": 3, "seed": 1})
    for length in (3, 41)
]


def answer(server, name, request):
    path, body = request
    status, reply = server.ask(path, body | {"model": name})
    assert status == 200 and reply["model"] == name, reply
    return reply["choices"], reply["usage"]


def assert_answers_as_alone(base, adapters, *flags, base_flags=(), requests=REQUESTS):
    """`adapters` maps names to folders. Returns the log of the server that has them all."""
    expected = {}
    for name, folder in ({NAME: base} | adapters).items():
        with serving(folder, *flags, *(base_flags if name == NAME else ())) as alone:
            expected[name] = [answer(alone, NAME, request) for request in requests]
    assert len({json.dumps(answers) for answers in expected.values()}) == len(expected)
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    with (
        serving(base, "--max-batch-tokens", 23, *flags, "--lora-modules", *modules) as server,
        ThreadPoolExecutor(16) as clients,
    ):
        for _ in range(2):  # The second time, each finds its own prefix in the cache.
            asked = {n: [clients.submit(answer, server, n, r) for r in requests] for n in expected}
            assert {name: [one.result() for one in asked[name]] for name in asked} == expected
        return server.log()


def refusal(base, *flags):
    return shoal("serve", "--model", base, "--port", 0, *flags, exit_code=2)


def trained(scratch, base, name, *flags):
    write_rows(scratch / "rows.jsonl", ragged_rows(4))
    steps = ["--steps", 2, "--micro-batch", 2, "--lr", 0.02]
    shoal(
        "train", "--model", base, "--data", scratch / "rows.jsonl", "--output", scratch / name, *steps, *flags
    )
    return scratch / name


@pytest.fixture(scope="module")
def base():
    return tiny_model("llama_biased", dtype=torch.bfloat16)


def test_an_adapter_has_its_own_template_tokenizer_and_defaults(tmp_path):
    weights = tiny_model("llama_biased", dtype=torch.bfloat16, vocab_size=1501)
    base = shutil.copytree(weights, tmp_path / "base")
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZERS["qwen"]()))
    tokenizer.save(str(base / "tokenizer.json"))
    (base / "chat_template.jinja").write_text(TEMPLATE)
    (base / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5, "max_new_tokens": 7}))

    own = shutil.copytree(tiny_adapter(base, use_dora=True, r=9), tmp_path / "own")
    tokenizer.add_tokens(["Hello there"])
    tokenizer.save(str(own / "tokenizer.json"))
    (own / "chat_template.jinja").write_text("Be brief. " + TEMPLATE)
    (own / "generation_config.json").write_text(json.dumps({"top_k": 3, "max_new_tokens": 11}))
    plain = tiny_adapter(base, target_modules=["v_proj", "up_proj"], lora_bias=True)
    chat = {"messages": [{"role": "user", "content": "Hello there"}], "logprobs": True, "seed": 2}
    # Only one of the tokenizers has the token that the bias favours.
    favoured = {"logit_bias": {str(tokenizer.token_to_id("Hello there")): 50}}
    choice = chat | favoured | {"structured_outputs": {"choice": ["Hello there", "Bye"]}}
    requests = [*REQUESTS, (CHAT, chat), (CHAT, choice)]
    assert_answers_as_alone(base, {"own": own, "a/plain": plain}, requests=requests)


def test_an_adapter_without_a_tokenizer_keeps_its_template(tmp_path):
    weights = tiny_model("llama_biased", dtype=torch.bfloat16, vocab_size=1501)
    base = shutil.copytree(weights, tmp_path / "base")
    (base / "tokenizer.json").write_text(json.dumps(TOKENIZERS["qwen"]()))
    (base / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    adapter = tiny_adapter(base)
    prompts = {NAME: "Herring", "a": "Herring swim far", "b": "Herring swim"}
    lengths = {name: len(tokenizer.encode(prompt)) for name, prompt in prompts.items()}
    folders = {name: shutil.copytree(adapter, tmp_path / f"of-{name}") for name in prompts}
    for name, prompt in prompts.items():
        (folders[name] / "chat_template.jinja").write_text("{{ messages[0].content }}" + prompt[1:])
    chat = {"messages": [{"role": "user", "content": "H"}], "max_new_tokens": 1}
    assert generate(folders["a"], [chat])[0]["prompt_length"] == lengths["a"]
    with serving(folders[NAME], "--lora-modules", f"a={folders['a']}", f"b={folders['b']}") as server:
        assert {name: answer(server, name, (CHAT, chat))[1]["prompt_tokens"] for name in prompts} == lengths


def test_the_models_are_listed_and_share_no_cache(base):
    adapter = tiny_adapter(base)
    as_json = json.dumps({"name": "b=c", "path": str(adapter), "base_model_name": "any"})
    with serving(base, "--lora-modules", f"a={adapter}", "--lora-modules", as_json) as server:
        cards = server.client.models.list().data
        assert [(card.id, card.model_extra.get("parent")) for card in cards] == [
            (NAME, None),
            ("a", NAME),
            ("b=c", NAME),
        ]
        assert server.client.models.retrieve("b=c") == cards[2]
        with pytest.raises(openai.NotFoundError, match=f'"{NAME}", "a", "b=c"'):
            server.client.chat.completions.create(model="d", messages=[])
        for name, hits in [(NAME, 0), ("a", 0), ("b=c", 0), ("a", 32)]:
            answer(server, name, REQUESTS[1])
            assert server.metrics()["prefix_cache_hits_total"] == hits


@pytest.mark.parametrize(
    "family, flags",
    cases(
        [
            (family, flags)
            for family in FAMILIES
            for flags in ("--dtype bf16", "--quantize int4 --tensor-parallel 2")
        ],
        [("qwen3_moe", "--quantize int4 --tensor-parallel 2")],
    ),
)
def test_every_family_mixes_adapters(family, flags):
    base = tiny_model(family)
    adapters = {"all": tiny_adapter(base), "first": tiny_adapter(base, r=2, exclude_modules=r".*\.1\..*")}
    assert_answers_as_alone(base, adapters, *flags.split())


def adapted_mixture():
    base = tiny_model("qwen3_moe")
    adapters = {
        "experts": tiny_adapter(base, target_modules=["q_proj"], target_parameters=EXPERTS),
        "down": tiny_adapter(base, target_modules=[], target_parameters=EXPERTS[1:], r=3),
        "attention": tiny_adapter(base, target_modules=["q_proj", "o_proj"], use_dora=True),
    }
    return base, adapters


def test_adapters_on_experts_mix_with_rows_that_leave_them_alone():
    assert_answers_as_alone(*adapted_mixture())


@pytest.mark.exhaustive
def test_a_device_mixes_adapters_as_the_cpu_does():
    base, adapters = adapted_mixture()
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    scores = []
    for env in ({}, ON_A_DEVICE):
        with (
            serving(base, "--lora-modules", *modules, env=os.environ | env) as server,
            ThreadPoolExecutor(4) as clients,
        ):
            asked = [clients.submit(answer, server, name, REQUESTS[1]) for name in (NAME, *adapters)]
            scores.append([one.result()[0][0]["logprobs"]["token_logprobs"] for one in asked])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.exhaustive
def test_an_adapter_may_spell_the_names_of_a_multimodal_model_in_its_own_way(tmp_path):
    base = tiny_model("gemma3")
    usual = tiny_adapter(base, target_modules=r".*language_model.*(q|down)_proj")
    older = shutil.copytree(usual, tmp_path / "older")
    respelled = {
        name.replace("model.language_model.", "language_model.model."): 2 * tensor
        for name, tensor in read_weights(usual).items()
    }
    assert respelled.keys() != read_weights(usual).keys()
    save_file(respelled, older / "adapter_model.safetensors", metadata={"format": "pt"})
    assert_answers_as_alone(base, {"usual": usual, "older": older})


def test_the_base_is_held_as_the_adapters_remember_it(tmp_path, base):
    (tmp_path / "dora.json").write_text(json.dumps({"target_modules": "all-linear", "use_dora": True}))
    dora = trained(tmp_path, base, "dora", "--lora-config", tmp_path / "dora.json", "--quantize", "int4")
    log = assert_answers_as_alone(base, {"dora": dora}, base_flags=["--quantize", "int4"])
    assert "The base is held in int4" in log

    modules = ["--lora-modules", f"a={dora}", f"b={tiny_adapter(base)}"]
    assert f'"{dora}" was trained with the base in int4' in refusal(base, *modules)
    with serving(base, *modules, "--quantize", "none") as server:
        answer(server, "a", REQUESTS[0])
    assert "was trained on the base model" in refusal(tiny_model("llama_biased"), *modules[:2])


@pytest.mark.exhaustive
def test_adapters_that_need_different_bases_are_refused(tmp_path):
    base = tiny_model("deepseek_v3")
    adapter = trained(tmp_path, base, "qlora", "--lora-rank", 2, "--quantize", "int8")
    assert "kv_b_proj.weight unquantized" in refusal(base, "--lora-modules", f"a={adapter}")

    (tmp_path / "bf16.json").write_text(json.dumps({"bf16": {"enabled": True}}))
    flags = ["--lora-rank", 2, "--config", tmp_path / "bf16.json", "--save-every", 1]
    checkpoint = trained(tmp_path, base, "bf16", *flags) / "checkpoints" / "step-1"
    log = assert_answers_as_alone(base, {"a": checkpoint}, base_flags=["--dtype", "bf16"])
    assert "The base is held in bf16" in log
    assert "choose with --dtype" in refusal(
        base, "--lora-modules", f"a={checkpoint}", f"b={tiny_adapter(base)}"
    )


SHARED = {
    "copy": ({"modules_to_save": ["norm"]}, "norm.weight"),
    "head": ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.weight"),
    "embedding": ({"target_modules": ["embed_tokens"]}, "embed_tokens.weight"),
    "tokens": ({"trainable_token_indices": [1, 2]}, "embed_tokens.weight"),
    "biases": ({"bias": "all"}, ".bias"),
    "resized": ({"vocabulary": 300}, ".weight"),
}


@pytest.mark.parametrize("kind", cases(SHARED, ["copy"]))
def test_an_adapter_that_changes_what_all_rows_share_is_refused(base, kind):
    options, tensor = SHARED[kind]
    adapter = tiny_adapter(base, **options)
    for model, other in [(base, adapter), (adapter, tiny_adapter(base))]:
        message = refusal(model, "--lora-modules", f"a={other}")
        assert f'the adapter "{adapter}" changes ' in message and f"{tensor}, which all rows share" in message


def test_bad_values_are_refused(base):
    adapter = tiny_adapter(base)
    for modules, words in [
        ([adapter], "write NAME=DIR"),
        ([f"={adapter}"], "write NAME=DIR"),
        ([f"a={adapter}", f"a={adapter}"], 'the name "a" twice'),
        ([f"{base}={adapter}"], "which is the model's"),
        ([f"a={base}"], "takes LoRA adapters"),
        (['{"name": "a", "folder": "b"}'], '"folder"'),
    ]:
        assert words in refusal(base, "--lora-modules", *modules)
