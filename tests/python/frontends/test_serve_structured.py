"""Structured output and forced tools through the server, whose random model only a grammar can steer."""

import contextlib
import enum
import importlib.util
import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from servers import NAME, events, message, response, serving
from test_serve import CHAT, COMPLETE, HELLO, LEAST, chat, complete, talking_model, tokenizer_of
from test_serve_formats import CALLS, saying
from transformers.utils.chat_template_utils import render_jinja_template

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

BEGIN, END = (f"<\uff5ctool▁calls▁{word}\uff5c>" for word in ("begin", "end"))
SEPARATOR = "<\uff5ctool▁sep\uff5c>"

# For each form, enough of a call for the server to recognize it, with the markers of its reasoning.
FORMS = {
    "hermes": "<tool_call>NAME<think></think>",
    "qwen3_xml": "<tool_call><function=NAME></think>",
    "gemma4": "<|tool_call>NAME<|channel>thought<channel|>",
    "harmony": "<|channel|>to=functions.NAME<|call|>",
    "llama3": '"NAME", "parameters"',
    "glm": "<tool_call>NAME<arg_key></think>",
    "glm_0414": "<|assistant|>NAME",
    "functiongemma": "<start_function_call>NAME",
    "deepseek_v3": f"{BEGIN}function{SEPARATOR}NAME",
    "deepseek_v31": f"{BEGIN}NAME{SEPARATOR}",
    "mistral": "[TOOL_CALLS]NAME[ARGS][THINK][/THINK]",
    "mistral_list": "[TOOL_CALLS]NAME",
    "olmo3": "<function_calls>NAME(",
    "cohere": "<|START_ACTION|>NAME<|START_THINKING|><|END_THINKING|>",
    "none": "",
}
USUAL_FORMS = ["qwen3_xml", "gemma4"]

SPECIAL = """<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|channel|> <|message|> <|end|> <|start|>
    <|call|> <|python_tag|> <|assistant|> <start_function_call> <end_function_call> <escape> [TOOL_CALLS]
    [ARGS] [THINK] [/THINK] <|START_ACTION|> <|END_ACTION|> <|START_THINKING|> <|END_THINKING|>
    <|START_RESPONSE|> <|END_RESPONSE|>""".split()  # noqa: SIM905
SPECIAL += [BEGIN, END, SEPARATOR]
ORDINARY = "<think> </think> <tool_call> </tool_call> </arg_value> <function_calls>".split()  # noqa: SIM905
ORDINARY += ["</function_calls>", "\n</parameter>", '{"name": "book", "parameters": {', "book\n{"]


class Seat(enum.Enum):
    aisle = "aisle"
    quoted = '"1"'


class Leg(pydantic.BaseModel):
    to: str
    stops: list[Literal["1", "true"]] = pydantic.Field(max_length=2)
    tags: list[str]


class Booking(pydantic.BaseModel):
    name: str
    note: str | None
    code: str = pydantic.Field(pattern=r"^[0-9]{3}$")
    either: Literal["7"] | pydantic.conint(ge=10, le=99)
    seat: Seat
    paid: bool
    leg: Leg


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


OPTIONAL = {"properties": {"a b": {"type": "boolean"}, "é": {"enum": ["x\ny", None]}}}
PARTLY = {"properties": {key: {"const": key} for key in "abc"}, "required": ["b"]}
BOOK = openai.pydantic_function_tool(Booking, name="book")
STRICT = [BOOK, *(tool(*pair, strict=True) for pair in [("o.*|", OPTIONAL), ("part", PARTLY), ("now", None)])]
UNENFORCEABLE = {"type": "object", "properties": {"x": {"type": "array", "contains": {"not": {"const": 1}}}}}


def roomy_model(folder, **pieces):
    config = talking_model(folder, **pieces) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 4096}))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker") / "model"
    roomy_model(folder, pieces=SPECIAL + ORDINARY, special=SPECIAL)
    end = tokenizer_of(folder).token_to_id("</s>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return folder


@contextlib.contextmanager
def serving_form(model, folder, form):
    call = FORMS[form].replace("NAME", "{{ c.function.name }}")
    template = "{{ tools[0].function.name if tools }}" + CALLS.replace("CALL", call) + "{{ opening }}"
    (folder / "template.jinja").write_text(template)
    with serving(model, "--chat-template", folder / "template.jinja") as server:
        yield server


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving_form(model, tmp_path_factory.mktemp("hermes"), "hermes") as started:
        yield started


@pytest.fixture(scope="module")
def brief(model):
    """Options under which the model soon closes whatever it has opened."""
    biases = dict.fromkeys([*SPECIAL, *ORDINARY, *'"}])'], 5) | {"<|python_tag|>": 7.5, "</s>": 6, ",": 3}
    tokenizer = tokenizer_of(model)
    ids = {
        str(tokenizer.encode(text, add_special_tokens=False).ids[0]): bias for text, bias in biases.items()
    }
    return {"logit_bias": ids, "seed": 1, "max_tokens": 500}


def parts(message):
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning", None), message.content or "", calls


def both_ways(server, **options):
    """The choices that were not cut short, once the stream has proved to be the same."""
    whole = chat(server, **options).choices
    streamed = [[None, "", [], None] for _ in whole]
    for choice in (choice for chunk in chat(server, stream=True, **options) for choice in chunk.choices):
        joined = streamed[choice.index]
        if reasoning := getattr(choice.delta, "reasoning", None):
            joined[0] = (joined[0] or "") + reasoning
        joined[1] += choice.delta.content or ""
        for call in choice.delta.tool_calls or []:
            if call.id:
                joined[2].append((call.function.name, ""))
            name, arguments = joined[2][call.index]
            joined[2][call.index] = name, arguments + call.function.arguments
        joined[3] = choice.finish_reason
    assert streamed == [[*parts(choice.message), choice.finish_reason] for choice in whole]
    finished = [choice for choice in whole if choice.finish_reason != "length"]
    assert len(finished) * 2 >= len(whole), whole
    return finished


def called(choice, tools=STRICT):
    """The names of its calls, which must be valid."""
    schemas = {item["function"]["name"]: item["function"]["parameters"] for item in tools}
    calls = parts(choice.message)[2]
    assert choice.finish_reason == ("tool_calls" if calls else "stop"), choice
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name] or {"const": {}})
    return [name for name, _ in calls]


def assert_form_is_enforced(server, brief):
    for choice in both_ways(server, tools=STRICT, tool_choice=named("book"), n=3, **brief):
        assert called(choice) == ["book"] and choice.message.content is None, choice
    for choice in both_ways(
        server, tools=STRICT, tool_choice=allowed("required", "o.*|", "part", "now"), n=6, **brief
    ):
        assert set() < set(called(choice)) <= {"o.*|", "part", "now"} and choice.message.content is None, (
            choice
        )

    free = both_ways(server, tools=STRICT, parallel_tool_calls=False, n=12, **brief)
    assert {len(called(choice)) for choice in free} == {0, 1}

    answer = {"type": "json_schema", "json_schema": {"name": "leg", "schema": Leg.model_json_schema()}}
    for choice in both_ways(server, tools=STRICT[2:], response_format=answer, n=6, **brief):
        assert (
            not choice.message.content if called(choice) else Leg.model_validate_json(choice.message.content)
        )

    # A schema that is not strict is followed if it can be, and is never refused.
    for loose, schema in [(PARTLY, PARTLY), (UNENFORCEABLE, {"type": "object"})]:
        for choice in both_ways(server, tools=[tool("f", loose)], tool_choice=named("f"), n=4, **brief):
            assert called(choice, [tool("f", schema)]) == ["f"]


def test_qwens_json_calls_are_enforced(server, brief):
    assert_form_is_enforced(server, brief)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=[] if form in USUAL_FORMS else pytest.mark.exhaustive)
        for form in list(FORMS)[1:]
    ],
)
def test_each_other_form_is_enforced(tmp_path, model, brief, form):
    with serving_form(model, tmp_path, form) as server:
        assert_form_is_enforced(server, brief)


SHIPPED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

# What ends a reply that has a call, in each of these families' own templates.
ENDINGS = {
    "gemma4_v5": "<|tool_response>",
    "gptoss": "<|call|>",
    **dict.fromkeys(["qwen3_5_think", "qwen3_coder", "qwen3_thinking_2507"], "<|im_end|>"),
    **dict.fromkeys(["glm4moe", "glm4_7"], "<|observation|>"),
    **dict.fromkeys(["deepseekv3_v4", "deepseekv3_v5"], "<\uff5cend▁of▁sentence\uff5c>"),
    **dict.fromkeys(["mistral_medium_3_5", "olmo3_instruct"], "</s>"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ENDINGS)
def test_a_model_may_write_a_call_as_its_own_template_does(tmp_path, family):
    """Two tokens are the whole reply, so the model says it if and only if the grammar takes it."""
    leg = {"type": "object", "properties": {"to": {"type": "array", "items": {"type": "string"}}}}
    kinds = {"name": {"type": "string"}, "days": {"type": "integer"}, "leg": leg, "paid": {"type": "boolean"}}
    tools = [tool("book", {"type": "object", "properties": kinds}, description="Books.", strict=True)]
    arguments = {"name": ' "a",\n<b>', "days": 3, "leg": {"to": ["1", "b"]}, "paid": True}
    written = json.dumps(arguments) if family.startswith("deepseek") else arguments
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "book", "arguments": written}}
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [call],
        "reasoning_content": "So.",
        "thinking": "So.",
    }
    template = SHIPPED / f"{family}.jinja"
    variables = {"tools": tools, "bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
    prompt, whole = (
        render_jinja_template(
            [messages],
            chat_template=template.read_text(),
            add_generation_prompt=messages is HELLO,
            **variables,
        )[0][0]
        for messages in (HELLO, [*HELLO, turn])
    )
    reply = whole.removeprefix(prompt).rstrip().removesuffix(ENDINGS[family])
    pieces = [reply[:-3], reply[-3:], "Done."]
    model = roomy_model(tmp_path / "model", pieces=pieces)
    (model / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    more = {"stop_token_ids": [tokenizer_of(model).token_to_id("Done.")]}
    more["chat_template_kwargs"] = {"enable_thinking": True}
    with serving(model, "--chat-template", template) as server:
        for choice in ("auto", "required"):
            said = chat(server, tools=tools, tool_choice=choice, extra_body=more, **saying(model, pieces))
            assert called(said.choices[0], tools) == ["book"], reply
            assert json.loads(said.choices[0].message.tool_calls[0].function.arguments) == arguments


def test_the_clients_helpers_parse_answers_and_calls(server, brief):
    completions = server.client.chat.completions
    asked = {"model": NAME, "messages": HELLO, "extra_body": {"chat_template_kwargs": {"opening": "<think>"}}}
    answer = completions.parse(response_format=Booking, **asked, **brief).choices[0].message
    assert isinstance(answer.parsed, Booking) and answer.reasoning
    with completions.stream(response_format=Booking, **asked, **brief) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == answer.parsed

    asked |= {"tools": [BOOK], "tool_choice": named("book")}
    [call] = completions.parse(**asked, **brief).choices[0].message.tool_calls
    with completions.stream(**asked, **brief) as stream:
        seen = [event for event in stream if event.type.startswith("tool_calls.function.arguments")]
    assert len(seen) > 20 and seen[-1].parsed_arguments == call.function.parsed_arguments
    assert isinstance(call.function.parsed_arguments, Booking)


def test_a_call_that_is_cut_off_can_be_sent_back(server, brief):
    asked = brief | {"tools": [BOOK], "tool_choice": named("book")}
    whole = chat(server, **asked)
    [cut] = chat(server, **asked | {"max_tokens": whole.usage.completion_tokens - 25}).choices
    [(_, arguments)], [(_, start)] = parts(whole.choices[0].message)[2], parts(cut.message)[2]
    assert cut.finish_reason == "length" and arguments.startswith(start) and arguments != start
    assert chat(server, [*HELLO, cut.message], tools=[BOOK], max_tokens=1).choices


CHOICES = ["a|b", ".*", '"\\', "x</think><tool_call>{}", "é "]
RULES = 'root ::= "(" root ")" | "x"'
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
PATTERNS = {
    "choice": (CHOICES, "|".join(map(re.escape, CHOICES))),
    "regex": ("[a-c]{2}-[0-9]", "[a-c]{2}-[0-9]"),
    "grammar": (RULES, r"\(*x\)*"),
    "json": (PAIR, r"\[\s*[12]\s*,\s*[12]\s*\]"),
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_vllms_fields(server, brief, kind):
    value, pattern = PATTERNS[kind]
    older = json.dumps(value) if kind == "json" else value
    for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": older}):
        texts = [choice.message.content for choice in both_ways(server, n=4, extra_body=fields, **brief)]
        texts += [
            choice.text for choice in complete(server, ["a", "b"], n=2, extra_body=fields, **brief).choices
        ]
        assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_choice_stays_text(server, model, brief):
    for text in CHOICES:
        fields = {"guided_choice": [text], "chat_template_kwargs": {"opening": "</think>"}}
        assert parts(chat(server, extra_body=fields, **brief).choices[0].message) == (None, text, [])
        first = str(tokenizer_of(model).encode(text[0], add_special_tokens=False).ids[0])
        asked = brief | {"logit_bias": {first: 100}, "tools": STRICT[3:]}
        assert parts(chat(server, extra_body=fields, **asked).choices[0].message) == (None, text, [])


def test_any_json_object(server, brief):
    asked = brief | {"extra_body": {"response_format": {"type": "json_object"}}}
    assert isinstance(json.loads(chat(server, **asked).choices[0].message.content), dict)
    assert isinstance(json.loads(complete(server, "a", **asked).choices[0].text), dict)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


REFUSALS = [
    (schema_format(UNENFORCEABLE), "response_format", '"response_format".*contains'),
    (schema_format({"description": "a" * 2**20}), "response_format", "the limit is"),
    (schema_format(None), "response_format", 'needs a "schema"'),
    ({"response_format": {"type": "yaml"}}, "response_format", "text, json_object or json_schema"),
    ({"guided_regex": "("}, "guided_regex", '^"guided_regex"'),
    ({"guided_grammar": "root ::= nothing"}, "guided_grammar", "nothing"),
    ({"guided_choice": [1]}, "guided_choice", "a list of strings"),
    ({"guided_regex": "a", **schema_format({})}, "guided_regex", "give only one"),
    (
        {"structured_outputs": {"whitespace_pattern": " "}},
        "structured_outputs",
        "whitespace_pattern.* not sup",
    ),
    ({"tools": [tool("f", UNENFORCEABLE, strict=True)], **schema_format({})}, "tools", 'in "f".*contains'),
    ({"tools": STRICT, **schema_format(UNENFORCEABLE)}, "response_format", "contains"),
    ({"tools": [tool("f", {"type": "array"}, strict=True)]}, "tools", 'must be "object"'),
    ({"tools": [tool("f<")], "tool_choice": "required"}, "tools", "rename it"),
    ({"tools": [tool("f"), tool("f")], "tool_choice": "required"}, "tools", "two tools"),
    ({"tools": STRICT, "tool_choice": named("f")}, "tool_choice", 'none named "f"'),
    ({"tools": STRICT, "tool_choice": allowed("any", "now")}, "tool_choice", "auto or required"),
    ({"tool_choice": "required"}, "tool_choice", "no tool to call"),
]


def test_a_refusal_names_the_field_and_the_cause(server):
    for fields, field, reason in REFUSALS:
        status, body = server.ask(CHAT, LEAST[CHAT] | fields)
        assert status == 400 and body["error"]["param"] == field, body
        assert re.search(reason, body["error"]["message"]), body


def slow_request(index):
    """Each takes seconds to compile."""
    keys = {f"{index}_{key}": {"type": "string", "pattern": f"^[^a]{{1,{key}}}$"} for key in range(100, 400)}
    return message(COMPLETE, {"prompt": "a", "max_tokens": 1, "guided_json": {"properties": keys}})


def test_compiling_holds_up_nobody_and_ends_when_its_client_leaves(model, brief):
    with serving(model, "--max-queue", 13) as server:
        with contextlib.ExitStack() as clients:
            waiting = [clients.enter_context(server.send(slow_request(index))) for index in range(12)]
            assert complete(server, "a", max_tokens=1).choices
            asked = {"prompt": "a", "guided_choice": ["yes"], "stream": True}
            with server.send(message(COMPLETE, asked)) as connection:
                assert "".join(event["choices"][0]["text"] for event in events(response(connection))) == "yes"
            with pytest.raises(openai.RateLimitError, match="formats to be compiled"):
                complete(server, "a", n=13, extra_body={"guided_choice": ["yes"]})
            waiting[-1].setblocking(False)
            with pytest.raises(BlockingIOError):
                waiting[-1].recv(1)
        # It would drain the queue before it stops.
        server.process.terminate()
        assert server.process.wait(10) == 0
