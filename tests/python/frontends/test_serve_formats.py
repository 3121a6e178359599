"""Reasoning and tool calls whose markers are special tokens, through the server."""

import functools
import re

import openai
import pytest
from servers import serving
from test_serve import HELLO, TOOLS, chat, parts_of, streamed_chat, talking_model, tokenizer_of

HARMONY = [
    "<|channel|>analysis<|message|>",
    "Hm.",
    "<|end|><|start|>assistant",
    "<|channel|>",
    "commentary to=functions.weather ",
    "<|message|>",
    '{"in": "Ås"}',
    "<|call|>",
]
MISTRAL = ["[THINK]", "Well.", "[/THINK]", "[TOOL_CALLS]", "tide", "[CALL_ID]", "abcdefghi", "[ARGS]", "{ }"]
GLM = ["<tool_call>", "tides", "\n<arg_key>"]
PIECES = [*HARMONY, *MISTRAL, *GLM, "Made up."]

CALLS = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    special = [piece for piece in PIECES if piece[0] in "<["]
    return talking_model(tmp_path_factory.mktemp("talker") / "model", pieces=PIECES, special=special)


def saying(model, pieces):
    """Options under which the model says these pieces, each once."""
    ids = map(tokenizer_of(model).token_to_id, pieces)
    biases = {str(token): 100 - 0.1 * place for place, token in enumerate(ids)}
    return {"temperature": 0, "presence_penalty": 2, "logit_bias": biases, "max_tokens": len(pieces)}


def served(model, folder, template):
    (folder / "template.jinja").write_text(template)
    return serving(model, "--chat-template", folder / "template.jinja")


def test_harmony_stops_at_a_call_although_the_model_lists_no_end_token(tmp_path, model):
    call = "to=functions.{{ c.function.name }}<|channel|><|call|>"
    effort = "{{ raise_exception(reasoning_effort ~ enable_thinking ~ thinking) if reasoning_effort }}"
    with served(model, tmp_path, effort + "{{ tools | tojson }}" + CALLS.replace("CALL", call)) as server:
        for ask in (chat, streamed_chat):
            reply = ask(server, tools=TOOLS, **saying(model, [*HARMONY, "Made up."]))
            assert parts_of(reply) == ("Hm.", "", [("weather", {"in": "Ås"})], "tool_calls")
        assert parts_of(chat(server, **saying(model, HARMONY[:5]))) == ("Hm.", "", [], "length")
        for asked, seen in [("high", "highTrueTrue"), ("none", "noneFalseFalse")]:
            with pytest.raises(openai.BadRequestError, match=seen):
                chat(server, reasoning_effort=asked)


def test_mistrals_own_id_is_kept(tmp_path, model):
    call = "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
    with served(model, tmp_path, "[THINK]?[/THINK]" + CALLS.replace("CALL", call)) as server:
        ask = functools.partial(chat, server, tools=TOOLS, **saying(model, MISTRAL))
        reply = ask(HELLO)
        assert parts_of(reply) == ("Well.", "", [("tide", {})], "length")
        message = reply.choices[0].message
        assert message.tool_calls[0].id == "abcdefghi"
        assert ask([*HELLO, message]).choices[0].message.tool_calls[0].id.startswith("call_")


def test_a_stop_string_does_not_complete_a_call(tmp_path, model):
    with served(model, tmp_path, CALLS.replace("CALL", "<tool_call><arg_key>")) as server:
        options = saying(model, GLM) | {"tools": TOOLS}
        assert parts_of(chat(server, stop="\n", **options))[1:] == ("tides", [], "stop")
        end = {"stop_token_ids": [tokenizer_of(model).token_to_id(GLM[-1])]}
        assert parts_of(chat(server, extra_body=end, **options))[2:] == ([("tides", {})], "tool_calls")


def test_tools_are_described_if_the_template_leaves_them_out(tmp_path, model):
    call = "<\uff5ctool▁calls▁begin\uff5c>{{ c.function.name }}<\uff5ctool▁sep\uff5c>"
    show = "{{ raise_exception(messages[0].content[:60]) if messages[-1].content == 'Show' }}"
    tokenizer = tokenizer_of(model)
    with served(model, tmp_path, show + CALLS.replace("CALL", call)) as server:
        for first, start in [([], "## Tools"), ([{"role": "system", "content": "So."}], r"So.\s+## Tools")]:
            with pytest.raises(openai.BadRequestError) as refusal:
                chat(server, [*first, {"role": "user", "content": "Show"}], tools=TOOLS)
            assert re.search(rf"(?s): {start}.*### weather", refusal.value.body["message"])

        def count_prompt(description):
            tools = [{"type": "function", "function": {"name": "f", "description": description}}]
            return chat(server, tools=tools, max_tokens=1).usage.prompt_tokens

        # A description is not to be trusted, so it cannot spell a special token.
        assert len(tokenizer.encode("<|call|>", add_special_tokens=False).ids) == 1
        assert count_prompt("<|call|>" * 20) > count_prompt("") + 40
