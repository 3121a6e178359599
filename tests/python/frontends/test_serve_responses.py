"""/v1/responses: its items and events, and that it gives the model the prompt that it should."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import torch
from generations import generate
from openai.types.responses import Response
from response_streams import RESPONSES, parts_in, replay, stream_of, validated
from safetensors.torch import save_file
from servers import NAME, serving
from test_serve import HELLO, PIECES, QWEN_CALL, TOOLS, saying, talking_model, template_with, tokenizer_of
from tiny_models import read_weights

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
LOGPROBS = {"include": ["message.output_text.logprobs", "reasoning.encrypted_content"]}
POISON = PIECES[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its template prints all that a message has, and its logits are NaN after POISON."""
    folder = talking_model(tmp_path_factory.mktemp("talker") / "model")
    template = template_with(QWEN_CALL + "#{{ c.id }}").replace(
        "{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}|{{ m.tool_call_id }}"
    )
    (folder / "chat_template.jinja").write_text("{{ reasoning_effort }}" + template)
    weights = read_weights(folder)
    weights["model.embed_tokens.weight"][tokenizer_of(folder).token_to_id(POISON)] = torch.nan
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as started:
        yield started


def script(model, pieces):
    options = saying(model, pieces)
    return {"input": "Hello", **options.pop("extra_body"), **options}


def without_ids(whole):
    text = re.sub(r'"(resp|rs|msg|fc|call)_[0-9a-f]{16}"', r'"\1"', json.dumps(whole))
    return json.loads(re.sub(r'"(created_at|completed_at|cached_tokens)": \d+', r'"\1": 0', text))


def respond(server, **body):
    """The whole response, which must equal the streamed one."""
    status, whole = server.ask(RESPONSES, body)
    assert status == 200, whole
    assert without_ids(replay(stream_of(server, body))) == without_ids(validated(Response, whole))
    return whole


def statuses(whole):
    return [(item["type"], item["status"]) for item in whole["output"]], whole["status"]


def call(name, **more):
    return {"type": "function_call", "call_id": name, "name": "weather", "arguments": '{"in":1}'} | more


def test_every_kind_of_item_reaches_the_prompt(server, model):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"role": "developer", "content": parts("input_text", "Be", "kind")},
        {"type": "message", "role": "user", "content": "{{ 7 * 7 }}"},
        {
            "type": "reasoning",
            "id": "r",
            "summary": parts("summary_text", "No"),
            "content": parts("reasoning_text", "Hm"),
        },
        {"role": "assistant", "id": "m", "status": "completed", "content": parts("output_text", "On it")},
        call("a"),
        call("b", id="fc_1", status="completed"),
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        {"type": "function_call_output", "call_id": "b", "output": parts("input_text", "Sun")},
        {"type": "reasoning", "summary": parts("summary_text", "So")},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never"}]},
        {"role": "assistant", "content": "Sorry"},
        {"role": "system", "content": "Go on"},
    ]
    called = '<tool_call>{"name": "weather", "arguments": {"in": 1}}#'
    turns = [
        "system: |Be brief\n\nBe\nkind|",
        "user: |{{ 7 * 7 }}|",
        f"assistant: Hm|On it|{called}a{called}b",
    ]
    turns += [
        "tool: |Rain|a",
        "tool: |Sun|b",
        "assistant: So|Never|",
        "assistant: |Sorry|",
        "system: |Go on|",
    ]
    prompt = "low" + json.dumps(TOOLS) + "".join(f"<s>{turn}</s>" for turn in turns) + "<s>assistant:"
    row = {"prompt": prompt, "seed": 1, "top_k": 0, "temperature": 0.5, "max_new_tokens": 12}
    (expected,) = generate(model, [row], "--top-logprobs", 2)

    repeated = {
        "instructions": "Be brief",
        "tools": FLAT_TOOLS,
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    repeated |= {
        "model": NAME,
        "temperature": 0.5,
        "max_output_tokens": 12,
        "top_logprobs": 2,
        "store": False,
    }
    repeated |= {"metadata": {"a": "b"}, "text": {"format": {"type": "text"}, "verbosity": "medium"}}
    whole = respond(server, input=items, seed=1, skip_special_tokens=False, **repeated, **LOGPROBS)
    assert whole | repeated == whole and whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert statuses(whole) == ([("message", "incomplete")], "incomplete")
    (part,) = whole["output"][0]["content"]
    assert part["text"] == expected["generated_text"]
    assert [entry["logprob"] for entry in part["logprobs"]] == expected["logprobs"]
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}
    length, usage = expected["prompt_length"], whole["usage"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (length, 12, length + 12)


def test_usage_counts_the_cached_prompt(server):
    asked = {"model": NAME, "input": "Only here. " * 20, "max_output_tokens": 2}
    first, second = (server.client.responses.create(**asked).usage for _ in range(2))
    assert first.input_tokens_details.cached_tokens == 0
    assert first.input_tokens - 32 <= second.input_tokens_details.cached_tokens < first.input_tokens


def test_reasoning_text_and_calls_are_items(server, model):
    asked = script(model, PIECES[:8]) | {"tools": FLAT_TOOLS}
    whole = respond(server, **asked, **LOGPROBS)
    assert parts_in(whole) == ("Hm.", "On it.", [("weather", '{"in": "Ås"}'), ("time", "{}")])
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert statuses(whole) == ([(kind, "completed") for kind in kinds], "completed")
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}
    assert [entry["token"] for entry in whole["output"][1]["content"][0]["logprobs"]] == PIECES[3:4]
    pieces = [event for event in stream_of(server, asked) if event["type"].endswith("arguments.delta")]
    assert [piece["output_index"] for piece in pieces].count(2) > 1

    assert len(parts_in(respond(server, **asked, parallel_tool_calls=False))[2]) == 1
    assert parts_in(respond(server, **asked, tool_choice="none")) == ("Hm.", "".join(PIECES[3:8]), [])
    cut = respond(server, **asked, max_output_tokens=2)
    assert statuses(cut) == ([("reasoning", "incomplete")], "incomplete")
    cut = respond(server, **asked, max_output_tokens=6)
    assert statuses(cut)[0][1:] == [("message", "completed"), ("function_call", "incomplete")]
    silent = respond(server, **script(model, PIECES[:3]))
    assert statuses(silent) == ([("reasoning", "completed"), ("message", "completed")], "completed")


def test_the_clients_items_go_back_as_a_chats_message_does(server, model):
    options = saying(model, PIECES[:7])
    biases = options.pop("extra_body") | options
    asked = {"model": NAME, "tools": FLAT_TOOLS}
    with server.client.responses.stream(input=HELLO, extra_body=biases, **asked) as stream:
        first = stream.get_final_response()
    *_, made = first.output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Rain"}
    items = [*HELLO, *first.output, result]
    second = server.client.responses.create(input=items, temperature=0, max_output_tokens=9, **asked)

    calls = [{"id": made.call_id, "function": {"name": made.name, "arguments": made.arguments}}]
    messages = [*HELLO, {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls}]
    messages.append({"role": "tool", "tool_call_id": made.call_id, "content": "Rain"})
    chat = server.client.chat.completions.create(
        model=NAME, messages=messages, tools=TOOLS, temperature=0, max_tokens=9
    )
    assert second.output_text == chat.choices[0].message.content
    assert second.usage.input_tokens == chat.usage.prompt_tokens


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grå"]
    is_windy: bool


class Tide(pydantic.BaseModel):
    is_high: bool


def test_the_client_parses_structured_output_and_forced_calls(server, model):
    end = tokenizer_of(model).token_to_id("</s>")
    extras = {"stop_token_ids": [end], "seed": 1, "logit_bias": {end: 20}}
    asked = {"model": NAME, "input": "Hello", "extra_body": extras}
    whole = server.client.responses.parse(text_format=Weather, **asked)
    with server.client.responses.stream(text_format=Weather, **asked) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert isinstance(whole.output_parsed, Weather) and whole.text.format.name == "Weather"

    tools = [openai.pydantic_function_tool(kind) for kind in (Weather, Tide)]
    for kind in (Weather, Tide):
        named = {"type": "function", "name": kind.__name__}
        for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
            (made,) = server.client.responses.parse(tools=tools, tool_choice=choice, **asked).output
            assert isinstance(made.parsed_arguments, kind)


def test_a_failure_in_mid_stream_keeps_what_came_before(server, model):
    asked = script(model, [*PIECES[:3], POISON])
    failed = replay(stream_of(server, asked))
    assert statuses(failed) == ([("reasoning", "completed"), ("message", "incomplete")], "failed")
    assert failed["error"]["code"] == "server_error" and failed["usage"]["output_tokens"] == 4
    for streams in (False, True):
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.responses.create(model=NAME, stream=streams, extra_body=asked))


def test_a_refusal_names_its_field(server):
    def item(*given):
        return {"input": [*HELLO, *given]}

    function = FLAT_TOOLS[0]
    unenforced = {"type": "json_schema", "name": "a", "strict": True, "schema": {"not": {"type": "string"}}}
    refusals = [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "a"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "a"}}, "prompt", "stores nothing"),
        ({"store": True}, "store", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"truncation": "auto"}, "truncation", "never shortened"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"text": "json"}, "text", "must be an object"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format", "text.format"),
        ({"text": {"format": unenforced}}, "text.format", "#/not"),
        ({"reasoning": {"summary": "concise"}}, "reasoning.summary", "sent whole"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "one of none"),
        ({"include": ["everything"]}, "include", '"everything" is not supported'),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens", "whole number from 1"),
        ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
        ({"n": 2}, "n", "one reply"),
        ({"previous_input_messages": HELLO}, "previous_input_messages", 'belong in "input"'),
        ({"enable_response_messages": True}, "enable_response_messages", "not supported"),
        ({"text": {"type": "json_object"}}, "text", '"type" is unknown; use any of format'),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format", '"schema" beside'),
        ({"reasoning": {"enabled": False}}, "reasoning", '"enabled" is unknown'),
        (item({"role": "assistant", "content": "", "tool_calls": [{}]}), "input", '"function_call" item'),
        ({"instructions": HELLO}, "instructions", "must be a string"),
        ({"tools": [{"type": "web_search"}]}, "tools", 'web_search.*only tools of the "type" "function"'),
        ({"tools": TOOLS}, "tools", 'needs a "name" beside'),
        ({"tools": [function | {"defer_loading": True}]}, "tools", '"defer_loading" is not supported'),
        ({"tools": [function], "tool_choice": {"type": "mcp"}}, "tool_choice", "only tools of"),
        ({"tools": [function], "tool_choice": function | {"name": "no"}}, "tool_choice", '"no"'),
        ({"input": None}, "input", 'no "input"'),
        ({"input": []}, "input", "at least one message"),
        (item({"id": "msg_1"}), "input", "item 2 .*item_reference"),
        (item({"type": "web_search_call"}), "input", '"web_search_call" is not supported'),
        (item({"role": "tool", "content": "a"}), "input", 'the role "tool" is unknown'),
        (item({"role": "user", "content": [{"type": "input_image"}]}), "input", "only text"),
        (item({"type": "reasoning", "summary": [], "encrypted_content": "a"}), "input", "cannot be read"),
        (item({"type": "function_call_output", "call_id": "a", "output": ""}), "input", "send the call too"),
    ]
    for fields, name, reason in refusals:
        status, body = server.ask(RESPONSES, {"input": "a", "stream": True} | fields)
        assert status == 400 and body["error"]["param"] == name, (fields, body)
        assert re.search(reason, body["error"]["message"]), body
