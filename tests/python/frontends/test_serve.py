"""What `shoal serve` answers: OpenAI's protocol through the official client, and MII's."""

import functools
import json
import os
import re
import shutil

import openai
import pytest
import reference
import tokenizers
import torch
from generations import TEMPLATE, generate, with_defaults
from safetensors.torch import save_file
from servers import NAME, events, message, response, serving
from tiny_models import read_weights, tiny_model
from tiny_tokenizers import FAMILIES as TOKENIZERS

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PROMPTS = ["The tokens of the text", "日本語, café 👍🏽 and more"]
VERBATIM = {"skip_special_tokens": False}  # As `shoal generate` prints a reply.
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]

# Tokens whose logits are always 0, so that biases can make the model say them.
PIECES = [
    "<think>\n",
    "Hm.\n</thi",
    "nk>\n\n",
    "On it.\n<tool_",
    'call>{"name": "weather", ',
    '"arguments": {"in',
]
PIECES += [
    '": "Ås"}}</tool_call>\n',
    '<tool_call>{"name": "time"}',
    '{"name": "weather", "parameters": {"in": 1}}',
    '<tool_call>{"name": "count", "arguments": {"to": 100000000000000000001}}',
]

QWEN_CALL = '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
LLAMA_CALL = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'


def template_with(call):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}</s>{% endfor %}<s>assistant:{{ opening }}"
    )


def tokenizer_of(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def talking_model(folder, family="qwen", pieces=PIECES, special=()):
    """It has more rows than there are ids, and no end token."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZERS[family]()))
    tokenizer.add_tokens(
        [tokenizers.AddedToken(piece, normalized=False, special=piece in special) for piece in pieces]
    )
    with_defaults(tiny_model("llama_biased", vocab_size=1501, max_position_embeddings=999), folder)
    weights = read_weights(folder)
    weights["lm_head.weight"][[tokenizer.token_to_id(piece) for piece in pieces]] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template_with(QWEN_CALL))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_model(tmp_path_factory.mktemp("talker") / "model")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--max-batch-tokens", 23, "--deployment-name", "herring") as started:
        yield started


def complete(server, prompt, **options):
    return server.client.completions.create(model=NAME, prompt=prompt, **options)


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model=NAME, messages=messages, **options)


def streamed_chat(server, messages=HELLO, **options):
    """As the client itself puts the chunks together."""
    usage = {"include_usage": True}
    with server.client.chat.completions.stream(
        model=NAME, messages=messages, stream_options=usage, **options
    ) as chunks:
        return chunks.until_done().current_completion_snapshot


def streamed_texts(chunks):
    """Each choice's text and finish reason, and the usage."""
    *chunks, last = chunks
    assert not last.choices and {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    replies = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text, finish = replies.get(choice.index, ("", None))
        assert finish is None
        replies[choice.index] = (text + choice.text, choice.finish_reason)
    return [replies[index] for index in range(len(replies))], last.usage


def assert_usage(usage, prompts, replies):
    counts = (
        sum(reply["prompt_length"] for reply in prompts),
        sum(reply["generated_length"] for reply in replies),
    )
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))


def assert_completions_equal_generates(server, model, *flags):
    plain = generate(model, [{"prompt": PROMPTS[0]}], "--greedy", "--max-new-tokens", 30, *flags)[0]
    stop, end = plain["generated_text"][25:28], plain["token_ids"][7]
    penalties = {"frequency_penalty": 0.5, "presence_penalty": -0.3, "logit_bias": {"70": 4}}
    filters = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.3}
    cases = [  # What the client asks for, and the same as a row of prompts.
        ({"temperature": 0}, {}),
        ({"temperature": 0, "stop": ["never", stop]}, {"stop_strings": stop}),
        ({"temperature": 0, "stop_token_ids": [end], "ignore_eos": True}, {"eos_token_id": end}),
        (
            {"temperature": 0, "stop_token_ids": [end], "min_tokens": 9},
            {"eos_token_id": end, "min_new_tokens": 9},
        ),
        ({"temperature": 0, **penalties}, penalties),
        ({"seed": 3}, {"seed": 3, "temperature": 1, "top_k": 0}),
        ({"seed": 4, **filters}, {"seed": 4, **filters}),
    ]
    rows = [{"prompt": prompt} | row for _, row in cases for prompt in PROMPTS for _ in range(3)]
    expected = generate(model, rows, "--max-new-tokens", 30, *flags)
    assert len({reply["generated_text"] for reply in expected[::6]}) == len(cases)
    for index, (asked, _) in enumerate(cases):
        replies = expected[6 * index : 6 * index + 6]
        texts = [(reply["generated_text"], reply["finish_reason"]) for reply in replies]
        ask = functools.partial(complete, server, PROMPTS, n=3, max_tokens=30, extra_body=asked | VERBATIM)
        whole = ask()
        assert [(choice.text, choice.finish_reason) for choice in whole.choices] == texts, asked
        assert [choice.index for choice in whole.choices] == list(range(6))
        assert_usage(whole.usage, replies[::3], replies)
        assert streamed_texts(ask(stream=True, stream_options={"include_usage": True})) == (
            texts,
            whole.usage,
        )


def test_completions_equal_generates(server, model):
    assert_completions_equal_generates(server, model)


def test_a_repeated_prompt_gets_a_new_sample_as_in_generate(server, model):
    expected = generate(model, [{"prompt": "a"}] * 2, "--seed", 1, "--top-k", 0, "--max-new-tokens", 9)
    reply = complete(server, ["a", "a"], seed=1, extra_body={"max_completion_tokens": 9})
    assert [choice.text for choice in reply.choices] == [row["generated_text"] for row in expected]


def test_a_quantized_model_ends_on_its_own_token_unless_that_is_ignored(tmp_path, model):
    flags = ["--quantize", "int4"]
    (plain,) = generate(model, [{"prompt": "a"}], "--greedy", "--max-new-tokens", 16, *flags)
    end = plain["token_ids"][5]
    with serving(with_defaults(model, tmp_path / "model", eos_token_id=end), *flags) as server:
        ended = complete(server, "a", temperature=0)
        assert ended.choices[0].finish_reason == "stop"
        assert ended.usage.completion_tokens == plain["token_ids"].index(end) + 1
        whole = complete(server, "a", temperature=0, extra_body={"ignore_eos": True})
        assert whole.choices[0].text == plain["generated_text"]


def test_a_message_may_have_no_content(server):
    asked = [[*HELLO, {"role": "assistant", "content": content}, *HELLO] for content in (None, "")]
    assert len({chat(server, messages, max_tokens=1).usage.prompt_tokens for messages in asked}) == 1


def test_tensor_parallel_completions_equal_generates(model):
    with serving(model, "--tensor-parallel", 2, "--allow-terminate") as server:
        assert_completions_equal_generates(server, model, "--tensor-parallel", 2)
        assert server.ask("/terminate") == (200, "terminating")
        assert server.process.wait(60) == 0


def test_chats_equal_generates(server, model):
    parts = [{"type": "text", "text": "{{ 7 * 7 }}"}, {"type": "text", "text": "{% raise %}"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    prompt = "<s>system: Be brief</s><s>user: {{ 7 * 7 }}\n{% raise %}</s><s>assistant:{{ 1 }}"
    expected = generate(model, [{"prompt": prompt}] * 2, "--seed", 1, "--top-k", 0, "--max-new-tokens", 25)
    extras = {"chat_template_kwargs": {"opening": "{{ 1 }}"}} | VERBATIM
    for ask in (chat, streamed_chat):
        reply = ask(server, messages, n=2, seed=1, max_completion_tokens=25, max_tokens=3, extra_body=extras)
        assert reply.model == NAME and reply.id.startswith("chatcmpl-")
        assert [
            (choice.message.role, choice.message.content, choice.finish_reason) for choice in reply.choices
        ] == [("assistant", row["generated_text"], "length") for row in expected]
        assert_usage(reply.usage, expected[:1], expected)


def test_lengths_that_are_left_open_fit_the_context(server):
    assert complete(server, [5] * 20).usage.completion_tokens == 16
    assert complete(server, [5] * 990).usage.total_tokens == 999
    assert chat(server).usage.total_tokens == 999


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen", "llama2"])
def test_echoed_logprobs_match_transformers(tmp_path, family):
    model = talking_model(tmp_path / "model", family)
    oracle, tokenizer = reference.load(model), tokenizer_of(model)
    text = "The tokens of 𝄞 the text, then the other tokens. " * 3
    encoded = tokenizer.encode(text)
    ids = encoded.ids
    scores = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)
    with serving(model, "--max-batch-tokens", 23) as server:
        for prompt, max_tokens in [(text, 0), ([ids], 1), (text, 1)]:
            reply = complete(server, prompt, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
            choice, found = reply.choices[0], reply.choices[0].logprobs
            tokens = ids[1:] + [scores[-1].argmax().item()] * max_tokens
            assert found.token_logprobs == pytest.approx(
                [None, *scores[range(len(tokens)), tokens].tolist()], abs=1e-4
            )
            assert found.top_logprobs[0] is None and reply.usage.completion_tokens == max_tokens
            for place, top in enumerate(found.top_logprobs[1:]):
                assert list(top.values())[:2] == pytest.approx(
                    scores[place].topk(2).values.tolist(), abs=1e-4
                )
                assert top[found.tokens[place + 1]] == found.token_logprobs[place + 1]
            assert "bytes:\\xf0" in found.tokens
            for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[2 : len(ids)]:
                assert choice.text[offset:].startswith("𝄞" if token.startswith("bytes:") else token)
        assert choice.text.startswith(text) and found.text_offset[-1] == len(text)


def test_chat_logprobs_equal_generates(server, model):
    expected = generate(
        model, [{"messages": HELLO}], "--greedy", "--max-new-tokens", 30, "--top-logprobs", 3
    )[0]
    for ask in (chat, streamed_chat):
        choice = ask(server, temperature=0, max_tokens=30, logprobs=True, top_logprobs=3).choices[0]
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == expected["logprobs"]
        assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
            [logprob for _, logprob in top] for top in expected["top_logprobs"]
        ]
        assert (
            bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
            == choice.message.content
        )


def saying(model, pieces):
    """Options under which the model says these pieces, each once, and then ends."""
    tokenizer = tokenizer_of(model)
    last = next(piece for piece in PIECES if piece not in pieces)
    ids = [tokenizer.token_to_id(piece) for piece in [*pieces, last]]
    biases = {str(token): 100 - 0.1 * place for place, token in enumerate(ids)}
    return {
        "temperature": 0,
        "presence_penalty": 2,
        "logit_bias": biases,
        "extra_body": {"stop_token_ids": ids[-1:]},
    }


def parts_of(reply):
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return (
        getattr(message, "reasoning_content", None),
        message.content or "",
        calls,
        reply.choices[0].finish_reason,
    )


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_reasoning_and_qwens_tool_calls(server, model, ask):
    ask = functools.partial(ask, server, tools=TOOLS)
    calls = [("weather", {"in": "Ås"}), ("time", {})]
    script = saying(model, PIECES[:8])
    reply = ask(**script)
    assert parts_of(reply) == ("Hm.", "On it.", calls, "tool_calls")
    assert len({call.id for call in reply.choices[0].message.tool_calls}) == 2
    assert parts_of(ask(**script, parallel_tool_calls=False))[2] == calls[:1]
    assert parts_of(ask(**script, tool_choice="none")) == ("Hm.", "".join(PIECES[3:8]), [], "stop")
    assert parts_of(ask(**script, max_tokens=5)) == ("Hm.", "".join(PIECES[3:5]), [], "length")

    script = saying(model, PIECES[1:4])
    script["extra_body"]["chat_template_kwargs"] = {"opening": "<think>\n"}
    assert parts_of(ask(**script)) == ("Hm.", PIECES[3], [], "stop")


def test_llamas_tool_call_and_its_result(tmp_path, model):
    (tmp_path / "llama.jinja").write_text(template_with(LLAMA_CALL))
    with serving(model, "--chat-template", tmp_path / "llama.jinja") as server:
        for ask in (streamed_chat, chat):
            reply = ask(server, tools=TOOLS, **saying(model, PIECES[8:9]))
            assert parts_of(reply) == (None, "", [("weather", {"in": 1})], "tool_calls")
        call = reply.choices[0].message
        assert call.content is None
        result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "Rain"}
        prompt = f"{json.dumps(TOOLS)}<s>user: Hello</s><s>assistant: {PIECES[8]}</s>"
        prompt += "<s>tool: Rain</s><s>assistant:"
        answer = chat(server, [*HELLO, call, result], tools=TOOLS, temperature=0, max_tokens=9)
        expected = complete(server, prompt, temperature=0, max_tokens=9)
        assert (answer.choices[0].message.content, answer.usage) == (expected.choices[0].text, expected.usage)


def test_a_template_without_calls_is_given_a_form(tmp_path, model):
    refusal = "{{ raise_exception(messages | tojson ~ tools) if messages | length > 1 }}"
    (tmp_path / "plain.jinja").write_text(refusal + TEMPLATE)
    with serving(model, "--chat-template", tmp_path / "plain.jinja") as server:
        reply = chat(server, tools=TOOLS, **saying(model, PIECES[3:8]))
        assert parts_of(reply)[2] == [("weather", {"in": "Ås"}), ("time", {})]
        results = [{"role": "tool", "tool_call_id": "a", "content": text} for text in ("Rain", "Noon")]
        with pytest.raises(openai.BadRequestError) as shown:
            chat(server, [*HELLO, reply.choices[0].message, *results, *HELLO], tools=TOOLS)
    first, calls, last = json.loads(re.search(r"(\[{.*}\])None", shown.value.body["message"])[1])
    assert re.fullmatch(r"(?s)## Tools.*### weather.*<tool_call>.*\n\nHello", first["content"])
    assert calls["content"].count("<tool_call>") == 2 and "tool_calls" not in calls
    assert last["role"] == "user" and re.fullmatch(r"(?s)<tool_response>.*Rain.*Noon.*Hello", last["content"])


def test_models(server):
    assert [model.id for model in server.client.models.list()] == [NAME]
    assert server.client.models.retrieve(NAME).max_model_len == 999
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.client.completions.create(model="other", prompt="a")


def test_miis_route_equals_generate(server, model):
    flags = ["--top-k", 0, "--top-p", 0.9, "--seed", 5]
    rows = generate(model, [{"prompt": prompt, "max_length": 40} for prompt in PROMPTS * 2], *flags)
    expected = [{key: row[key] for key in list(row)[:4]} for row in rows]
    asked = {"seed": 5, "max_length": 40, "max_new_tokens": 2}
    assert server.ask("/mii/herring", {"prompts": PROMPTS * 2, **asked}) == (200, expected)

    asked |= {"prompts": PROMPTS[0], "stream": True, "return_full_text": True}
    with server.send(message("/mii/herring", asked)) as connection:
        pieces = [piece for (piece,) in events(response(connection))]
    assert "".join(piece["generated_text"] for piece in pieces) == PROMPTS[0] + expected[0]["generated_text"]
    assert [piece["finish_reason"] for piece in pieces] == ["none"] * (rows[0]["generated_length"] - 1) + [
        "length"
    ]
    assert server.ask("/healthz") == (200, "ok") and server.ask("/terminate")[0] == 403


COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
WIDE = json.dumps({str(key): 0 for key in range(1025)})
REFUSALS = [
    (CHAT, {"chat_template": "{{ 1 }}"}, '"chat_template" .* not supported'),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, 'message 1 needs a "role"'),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"arguments": WIDE}]}]}, "more than 1024 keys"),
    (
        CHAT,
        {"messages": [{"role": "assistant", "function_call": {"arguments": WIDE}}]},
        "more than 1024 keys",
    ),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": f"[{WIDE}]"}]}, "must be an object"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, '"messages" cannot be an extra'),
    (CHAT, {"top_logprobs": 2}, '"logprobs" is not true'),
    (CHAT, {"max_tokens": 999}, "maximum context length is 999 tokens"),
    (COMPLETE, {"prompt": [5] * 999}, "the prompt has 999"),
    (COMPLETE, {"prompt": ""}, "no tokens"),
    (COMPLETE, {"prompt": [1501]}, "token ids from 0 to 1500"),
    (COMPLETE, {"prompt": ["a"] * 9, "n": 128}, "1152 replies, but the queue holds 1024"),
    (COMPLETE, {"top_logprobs": 2}, 'that number is "logprobs"'),
    (COMPLETE, {"best_of": 2}, '"best_of" is 2, but that is not supported'),
    (COMPLETE, {"min_new_tokens": 2}, '"min_new_tokens" is 2, but that is not supported'),
    (COMPLETE, {"num_beams": 2}, '"num_beams" is 2, but that is not supported'),
    (COMPLETE, {"tools": TOOLS}, "only /v1/chat/completions supports that"),
    (CHAT, {"reasoning_effort": "some"}, "it must be one of none, minimal"),
    (CHAT, {"cache_salt": 7}, '"cache_salt" is 7, but it must be a string'),
    (COMPLETE, {"max_tokens": 0}, '"max_tokens" is 0'),
    (COMPLETE, {"temperature": "hot"}, '"temperature" is "hot", but it must be a number from 0 to 2'),
    (COMPLETE, {"seed": 2**63}, '"seed" is'),
    (COMPLETE, {"logit_bias": {"1501": 1}}, "outside the model's vocabulary"),
    (COMPLETE, {"logit_bias": {"the": 1}}, "its keys are token ids"),
    (COMPLETE, {"stop": ["a"] * 17}, "at most 16 strings"),
    (COMPLETE, {"unknown": json.loads("[" * 64 + "]" * 64)}, "nests more than 64 levels"),
    ("/mii/herring", {"top_q": 1}, 'unknown parameter "top_q"'),
    ("/mii/herring", {"max_length": 1}, '"max_length" is 1, but the prompt already has'),
    ("/mii/herring", {"prompts": ["a", "b"], "stream": True}, "a stream takes one prompt"),
]
LEAST = {COMPLETE: {"prompt": "a"}, CHAT: {"messages": HELLO}, "/mii/herring": {"prompts": "a"}}


@pytest.mark.parametrize(("path", "fields", "reason"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_says_why(server, path, fields, reason):
    status, body = server.ask(path, LEAST[path] | fields)
    assert status == 400 and re.search(reason, body["error"]["message"]), body


def test_logits_that_are_not_finite_fail_one_request(tmp_path):
    folder = shutil.copytree(tiny_model("llama_biased"), tmp_path / "model")  # It has no tokenizer.
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][96] = torch.nan
    save_file(weights, folder / "model.safetensors")
    options = {
        "temperature": 0,
        "logprobs": 0,
        "logit_bias": {"96": -100},
        "extra_body": {"ignore_eos": True},
    }
    with serving(folder) as server:
        before = complete(server, [3, 4], **options).choices[0].logprobs
        for echo in (False, True):
            with pytest.raises(openai.InternalServerError, match="not finite"):
                complete(server, [[3, 4], [96] * 40], echo=echo, **options)
        with pytest.raises(openai.APIError, match="not finite"):
            list(complete(server, [96], stream=True))
        assert complete(server, [3, 4], **options).choices[0].logprobs == before
        assert len(before.tokens) == 16 and server.is_idle()


def test_on_a_gpu_the_cache_is_sized_from_its_free_memory(model):
    with serving(model, env=os.environ | {"SHOAL_ACCELERATOR": "simulated"}) as server:
        assert complete(server, PROMPTS).usage.completion_tokens == 32
        assert server.metrics()["kv_cache_capacity_tokens"] == 4096  # The least, since the device is tiny.
    with serving(model) as server:
        assert server.metrics()["kv_cache_capacity_tokens"] > 4096
