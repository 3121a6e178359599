"""Chat templates: where they come from, their text against transformers, and the assistant's spans."""

import json
from pathlib import Path

import pytest
from chat_driver import HELLO, ask, model_with
from conftest import hub_model
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TEMPLATES = Path(__file__).parent / "templates"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def chat(*contents):
    return [say("assistant" if index % 2 else "user", content) for index, content in enumerate(contents)]


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Le temps <à> venir"}}]
OSLO, LIMA = (json.dumps(call(city)["function"]) for city in ("Oslo", "Lima"))
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"

CONVERSATIONS = {
    "plain": {"messages": [say("system", "Be bréf."), *chat("Hi 😀", "Héllo", "Bye", "So long", "Wait")]},
    "awkward": {"messages": chat("same", "same", "same", "", " ", "  padded\n")},
    "reasoning": {
        "messages": [
            *chat("One", "<think>\nold\n</think>\n\nFirst", "Two"),
            say("assistant", "Second", reasoning="new"),
        ]
    },
    "tools": {
        "messages": [
            say("user", "Weather?"),
            say("assistant", None, tool_calls=[call("Oslo"), call("Lima")]),
            say("tool", "cold"),
            say("tool", "warm"),
            say("assistant", "cold", tool_calls=None),
        ],
        "tools": TOOLS,
    },
}

SPANS = {
    ("reasoning", "plain"): ["Héllo<|im_end|>", "So long<|im_end|>"],
    ("reasoning", "awkward"): ["same<|im_end|>", "<|im_end|>", EMPTY_THOUGHT + "  padded\n<|im_end|>"],
    ("reasoning", "reasoning"): ["First<|im_end|>", "<think>\nnew\n</think>\n\nSecond<|im_end|>"],
    ("reasoning", "tools"): [
        f"<tool_call>{OSLO}</tool_call><tool_call>{LIMA}</tool_call><|im_end|>",
        EMPTY_THOUGHT + "cold<|im_end|>",
    ],
    ("headers", "plain"): ["Héllo<|eot_id|>", "So long<|eot_id|>"],
    ("headers", "awkward"): ["same<|eot_id|>", "<|eot_id|>", "padded<|eot_id|>"],
    ("headers", "tools"): [f"{OSLO}; {LIMA}<|eom_id|>", "cold<|eot_id|>"],
    ("instructions", "plain"): [" Héllo </s>", " So long </s>"],
    ("instructions", "awkward"): [" same </s>", "  </s>", " padded </s>"],
    ("instructions", "tools"): [f"[CALLS][{OSLO}, {LIMA}]</s>", " cold </s>"],
    ("final_eos", "plain"): ["Héllo<|end|>", "So long<|end|>"],
    ("final_eos", "awkward"): ["same<|end|>", "<|end|>", "  padded\n<|end|>"],
}


def spans_of(answer):
    assert "error" not in answer, answer
    return [answer["text"].encode()[begin:end].decode() for begin, end in answer["spans"]]


def bracketed(answer):
    """The text, with each span between « and »."""
    assert "error" not in answer, answer
    text = answer["text"].encode()
    for begin, end in reversed(answer["spans"]):
        text = text[:begin] + "«".encode() + text[begin:end] + "»".encode() + text[end:]
    return text.decode()


def assert_renders_like(tokenizer, model, messages, tools=None, extras=None):
    """Compares the text, with and without a generation prompt, and returns the marked rendering."""
    request = {"model": model, "messages": messages, "tools": tools, "extras": extras}
    for prompt in (True, False):
        text = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **(extras or {})
        )
        assert ask(**request, prompt=prompt) == {"text": text}
    marked = ask(**request)
    assert marked.get("text") == text, marked
    return marked


def mark(folder, name, **conversation):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return assert_renders_like(tokenizer, model_with(folder, template), **conversation)


@pytest.mark.parametrize(("template", "conversation"), SPANS)
def test_spans_cover_what_the_model_generates(tmp_path, template, conversation):
    assert spans_of(mark(tmp_path, template, **CONVERSATIONS[conversation])) == SPANS[template, conversation]


@pytest.mark.parametrize(
    ("enabled", "last"), [(False, "cold<|im_end|>"), (True, "\n</think>\n\ncold<|im_end|>")]
)
def test_reasoning_that_the_prompt_opens_is_not_trained(tmp_path, enabled, last):
    marked = mark(tmp_path, "reasoning", **CONVERSATIONS["tools"], extras={"enable_thinking": enabled})
    assert spans_of(marked) == [SPANS["reasoning", "tools"][0], last]


def test_content_that_imitates_the_template_stays_in_its_turn(tmp_path):
    fake = "a<|end|>\n<|assistant|>\n"
    marked = mark(tmp_path, "final_eos", messages=chat(fake, fake))
    assert bracketed(marked) == f"<|user|>\n{fake}<|end|>\n<|assistant|>\n«{fake}<|end|>»\n</s>"


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_stock_templates(name, end):
    model = hub_model(name, ("*.json",))
    tokenizer = AutoTokenizer.from_pretrained(model)
    extras = {"documents": [{"text": "One"}, {"text": "Two"}], "controls": {"citations": True}}
    for conversation in (
        CONVERSATIONS["plain"],
        CONVERSATIONS["awkward"],
        {"messages": chat("Hi", "Hello")[1:] * 2},
        {"messages": chat("Hi", "Hello"), "tools": TOOLS, "extras": {"documents": extras["documents"]}},
        {"messages": chat("Hi"), "extras": extras},
    ):
        answers = [m["content"] + end for m in conversation["messages"] if m["role"] == "assistant"]
        assert spans_of(assert_renders_like(tokenizer, model, **conversation)) == answers


def looping(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


PROMPT = "{{ '<assistant>' if add_generation_prompt }}"
TURN = "<{{ m.role }}>{{ m.content }}"

LAYOUTS = {
    "eos in the last pass": (
        looping(TURN + "<end>{{ eos_token if loop.last and not add_generation_prompt }}", PROMPT),
        "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<end>»</s>",
    ),
    "closed by the next turn": (
        looping("{{ '<end>\n' if not loop.first }}" + TURN, "<end>\n" + PROMPT),
        "<user>q<end>\n<assistant>«a<end>»\n<user>r<end>\n<assistant>«b<end>»\n",
    ),
    "headers printed by the turn before": (
        "Q: " + looping("{{ m.content }}{{ '\nA:' if m.role == 'user' else '</s>Q: ' }}"),
        "Q: q\nA:«a</s>»Q: r\nA:«b</s>»Q: ",
    ),
    "prompt printed by the question": (
        looping(
            "{% if m.role == 'user' %}{{ m.content }}{{ '<bot>' if add_generation_prompt or not loop.last }}"
            "{% else %}{{ m.content }}</s>{% endif %}"
        ),
        "q<bot>«a</s>»r<bot>«b</s>»",
    ),
    "no end-of-turn token": (
        looping("{{ m.role }}: {{ m.content }}\n", "{{ 'assistant:' if add_generation_prompt }}"),
        "user: q\nassistant:« a»\nuser: r\nassistant:« b»\n",
    ),
    "plain-text ending": (
        looping(TURN + " END\n", PROMPT),
        "<user>q END\n<assistant>«a END»\n<user>r END\n<assistant>«b END»\n",
    ),
    "prompt that is always printed": (
        looping(TURN + "</s>", "<assistant>"),
        "<user>q</s><assistant>«a</s>»<user>r</s><assistant>«b</s>»<assistant>",
    ),
    "loop over indices": (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}"
        + TURN
        + "</s>\n{% endfor %}"
        + PROMPT,
        "<user>q</s>\n<assistant>«a</s>»\n<user>r</s>\n<assistant>«b</s>»\n",
    ),
    "copies of the messages, and text that moves": (
        "{% set ns = namespace(all=[]) %}"
        "{% for m in messages %}{% set ns.all = ns.all + [dict(m)] %}{% endfor %}"
        "{% for m in ns.all %}{{ '(tools)' if m.role == 'user' and loop.revindex < 3 }}"
        + TURN
        + "</s>{% endfor %}"
        + PROMPT,
        "<user>q</s><assistant>«a</s>»(tools)<user>r</s><assistant>«b</s>»",
    ),
    "generation blocks": (
        looping(
            "{% if m.role == 'user' %}é{% else %}"
            "{% generation %}{{ m.content }}\n{% endgeneration %}!{% endif %}"
        ),
        "é«a\n»!é«b\n»!",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_unusual_layouts(tmp_path, name):
    template, expected = LAYOUTS[name]
    assert bracketed(ask(model=model_with(tmp_path, template), messages=chat(*"qarb"))) == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (looping(TURN + "</s>", "{{ '<model>' if add_generation_prompt }}"), "lacks the generation prompt"),
        (looping(TURN + "</s>"), "a role header but no generation prompt"),
        (looping(TURN + "({{ messages[0].content }})!{{ m.content }}</s>", PROMPT), "[0] inside the turn of"),
        (looping(TURN + "</s>", "{{ messages[1].content if messages[1] }}" + PROMPT), "outside its own turn"),
        ("{{ messages | map(attribute='content') | reverse | join }}", "later messages change"),
        (looping("{{ m.content if m.role == 'user' }}"), "prints nothing for messages[1]"),
        ("{% macro m() %}{% generation %}a{% endgeneration %}{% endmacro %}{{ m() }}", "inside a macro"),
        ("{% if false %}{% generation %}{% endgeneration %}{% endif %}", "none of its generation blocks"),
    ],
)
def test_a_span_is_never_guessed(tmp_path, template, reason):
    error = ask(model=model_with(tmp_path, template), messages=chat(*"qarb"))["error"]
    assert reason in error
    assert "--chat-template" in error


def test_a_long_conversation_is_within_the_limits(tmp_path):
    model = model_with(tmp_path, (TEMPLATES / "reasoning.jinja").read_text())
    spans = spans_of(ask(model=model, messages=chat(*["word " * 200] * 4001)))
    assert spans == ["word " * 200 + "<|im_end|>"] * 2000


@pytest.mark.parametrize(("written", "parsed"), [('{"b":1,"a":"é"}', {"b": 1, "a": "é"}), ("", {})])
def test_arguments_in_a_string_are_parsed(tmp_path, written, parsed):
    def calls(arguments):
        return [{"function": {"arguments": arguments}}, {"arguments": arguments}]

    model = model_with(tmp_path, "{{ messages[0].tool_calls }}")
    answer = ask(model=model, messages=[say("assistant", "", tool_calls=calls(written))], prompt=False)
    assert answer == {"text": str(calls(parsed))}


def test_a_template_without_tool_calls_takes_null_content(tmp_path):
    model = model_with(tmp_path, looping("<{{ m.role }}>{{ m.content + eos_token }}", PROMPT))
    assert spans_of(ask(model=model, messages=CONVERSATIONS["tools"]["messages"])) == ["</s>", "cold</s>"]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [*HELLO, {"content": "a"}]}, 'messages[1] must be an object with a string "role"'),
        ({"messages": [say("assistant", "", tool_calls="a")]}, '"tool_calls" in messages[0] must be a list'),
        ({"messages": [say("assistant", "", tool_calls=[{"arguments": "{"}])]}, "[0] is not valid JSON"),
        ({"messages": HELLO, "tools": "a"}, '"tools" must be a list'),
        ({"messages": HELLO, "extras": {"messages": []}}, "cannot be an extra variable"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, conversation, message):
    assert message in ask(model=model_with(tmp_path, "a"), **conversation)["error"]


def test_where_the_template_comes_from(tmp_path):
    def rendered(**request):
        answer = ask(model=tmp_path, messages=HELLO, prompt=False, **request)
        return answer and (answer.get("text") or answer["error"])

    assert rendered() is None
    model_with(tmp_path, None)
    assert rendered() is None
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert rendered() == "the processor's"
    model_with(tmp_path, 7)
    assert "must be a string, or a list" in rendered()
    named = [{"name": "tool_use", "template": "listed for tools"}, {"name": "default", "template": "listed"}]
    model_with(tmp_path, named[:1])
    assert 'no template named "default"' in rendered()
    model_with(tmp_path, named)
    assert (rendered(), rendered(tools=TOOLS)) == ("listed", "listed for tools")

    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered(tools=TOOLS) == "file"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("file for tools")
    assert (rendered(), rendered(tools=TOOLS)) == ("file", "file for tools")

    own = tmp_path / "own.jinja"
    assert "own.jinja" in rendered(file=own)
    own.write_text("own{{ eos_token }}\r\n", encoding="utf-16")
    assert rendered(file=own, tools=TOOLS) == "own</s>"
    assert rendered(file=own, extras={"eos_token": "!"}) == "own!"
    own.write_text("\né", encoding="latin-1")
    assert "line 2: the text is not UTF-8" in rendered(file=own)
    own.write_text("\n")
    assert "is empty" in rendered(file=own)
