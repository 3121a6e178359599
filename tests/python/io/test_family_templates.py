"""The families' own chat templates, which TRL ships: their text, their trained tokens and their replies."""

import functools
import importlib.util
import itertools
import json
from pathlib import Path

import pytest
from chat_driver import ask, ask_all, model_with
from test_chat_template import bracketed, say
from test_data import Model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

SHIPPED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"

# For each template: its model's end token, the form of its calls, and what ends a reply that has a call.
TEMPLATES = {
    "gemma4_v5": ("<eos>", "gemma4", "<|tool_response>"),
    "qwen3_5_think": ("<|im_end|>", "qwen3_xml", "<|im_end|>"),
    "qwen3_coder": ("<|im_end|>", "qwen3_xml", "<|im_end|>"),
    "qwen3_thinking_2507": ("<|im_end|>", "hermes", "<|im_end|>"),
    "gptoss": ("<|return|>", "harmony", "<|call|>"),
    "deepseekv3_v4": (DEEPSEEK_END, "deepseek_v3", DEEPSEEK_END),
    "deepseekv3_v5": (DEEPSEEK_END, "deepseek_v31", DEEPSEEK_END),
    "glm4moe": ("<|endoftext|>", "glm", "<|observation|>"),
    "glm4_7": ("<|endoftext|>", "glm", "<|observation|>"),
    "mistral_medium_3_5": ("</s>", "mistral", "</s>"),
    "olmo3_instruct": ("<|endoftext|>", "olmo3", "<|endoftext|>"),
}
WITHOUT_REASONING = ["qwen3_coder", "deepseekv3_v4", "deepseekv3_v5", "olmo3_instruct"]

TYPES = {"code": "string", "days": "integer", "exact": "boolean", "filter": "object", "note": "string"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Höhe", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "75001", "days": 3, "exact": True, "filter": {"a": [1.5, "é"]}, "note": ' "a",\n<b> }'}
THINKING = {"enable_thinking": True}


def call(arguments, id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(content, id="abcdefghi"):
    return say("tool", content, tool_call_id=id)


def thought(text):
    """transformers' lowest level, which the tests call, leaves a template to pick either name."""
    return {"reasoning_content": text, "thinking": text}


def tool_use(name):
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False) if name.startswith("deepseek") else ARGUMENTS
    return [
        say("system", "Be brief."),
        say("user", "Tide?"),
        say("assistant", "", tool_calls=[call(arguments)], **thought("Look.")),
        result("Four"),
        say("assistant", "Four fathoms.", **thought("Seen.")),
    ]


TWO_ROUNDS = [
    say("user", "Late?"),
    say("assistant", "No.", **thought("Hm.")),
    say("user", "Sure?"),
    say("assistant", "Yes.", **thought("Well.")),
]


def source_of(name):
    return (SHIPPED / f"{name}.jinja").read_text(encoding="utf-8")


def in_transformers(name, end, messages, prompt=False, tools=TOOLS):
    """The text, and the ranges of its generation blocks."""
    [text], blocks = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=source_of(name),
        return_assistant_tokens_mask=name.endswith("_training"),
        add_generation_prompt=prompt,
        bos_token="<s>",
        eos_token=end,
        **THINKING,
    )
    return text, blocks[0] if blocks else []


def request_for(folder, name, end, messages, **more):
    model = model_with(folder, source_of(name), eos_token=end)
    return {"model": model, "messages": messages, "tools": TOOLS, "extras": THINKING} | more


def trained_parts(answer):
    assert "error" not in answer, answer
    edges = sorted(edge for span in answer["spans"] + answer["results"] for edge in span)
    text = answer["text"].encode()
    return [text[begin:end].decode().strip() for begin, end in zip(edges[::2], edges[1::2], strict=True)]


def joined_blocks(text, blocks):
    """The text of each run of adjacent blocks."""
    runs = itertools.groupby(enumerate(text), lambda at: any(begin <= at[0] < end for begin, end in blocks))
    return ["".join(letter for _, letter in run).strip() for is_inside, run in runs if is_inside]


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_and_trained_parts_are_those_of_transformers_and_trl(tmp_path, name):
    end = TEMPLATES[name][0]
    for messages in (tool_use(name), tool_use(name)[:3]):
        request = request_for(tmp_path, name, end, messages)
        prompt, whole, marked = ask_all(
            [request | {"messages": messages[:-1], "prompt": True}, request | {"prompt": False}, request]
        )
        assert prompt == {"text": in_transformers(name, end, messages[:-1], prompt=True)[0]}
        assert whole == {"text": in_transformers(name, end, messages)[0]}

        # TRL's copy of the template has generation blocks.
        text, blocks = in_transformers(f"{name}_training", end, tool_use("")[: len(messages)])
        expected = joined_blocks(text, blocks)
        if name == "olmo3_instruct":  # TRL's copy also changes the token that ends the last turn.
            expected[-1] = expected[-1].replace("<|im_end|>", end)
        assert trained_parts(marked) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_parsed_and_renders_as_it_was_written(tmp_path, name):
    end, form, call_end = TEMPLATES[name]
    messages = tool_use(name)
    prompt = in_transformers(name, end, messages[:2], prompt=True)[0]
    written = in_transformers(name, end, messages[:3])[0]
    assert written.startswith(prompt)
    reply = written.removeprefix(prompt).rstrip().removesuffix(call_end)

    parsed = ask(**request_for(tmp_path, name, end, messages[:2], reply=reply))
    [parsed_call] = parsed.pop("calls")
    assert (parsed_call["name"], json.loads(parsed_call["arguments"])) == ("tide", ARGUMENTS)
    assert parsed == {
        "format": form,
        "reasoning": "" if name in WITHOUT_REASONING else "Look.",
        "content": "",
    }

    sent_back = say(
        "assistant", None, tool_calls=[call(parsed_call["arguments"])], reasoning=parsed["reasoning"]
    )
    answer = ask(**request_for(tmp_path, name, end, [*messages[:2], sent_back, messages[3]], prompt=True))
    assert answer["text"].startswith(prompt + reply)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        path.stem
        for family in ("gemma", "qwen3", "gptoss", "deepseekv3", "glm4", "mistral", "olmo3", "cohere2")
        for path in sorted(SHIPPED.glob(f"{family}*.jinja"))
        if not path.stem.endswith("_training")
    ],
)
def test_every_revision_renders_as_in_transformers(tmp_path, name):
    plain = [say(message["role"], message["content"]) for message in TWO_ROUNDS]
    text = in_transformers(name, "</s>", plain, tools=None)[0]
    answer = ask(**request_for(tmp_path, name, "</s>", plain, tools=None))
    assert answer["text"].removesuffix("<|user|>") == text
    assert ["No." in part for part in trained_parts(answer)] == [True, False]


def prompt_of(folder, name, messages, tools=TOOLS):
    answer = ask(**request_for(folder, name, "</s>", [say("user", "?"), *messages], prompt=True, tools=tools))
    assert "error" not in answer, answer
    return answer["text"]


def test_gpt_oss_takes_a_preamble_parallel_calls_and_a_tool_without_a_description(tmp_path):
    calls = [call({"days": 1}, "one"), call({"days": 2}, "two")]
    sent = [
        say("assistant", "Wait.", reasoning="Hm.", tool_calls=calls),
        result("2", "two"),
        result("1", "one"),
    ]
    fitting = [
        say("user", "?"),
        say("assistant", "", thinking="Hm.\n\nWait.", tool_calls=calls[:1]),
        result("1"),
        say("assistant", "", tool_calls=calls[1:]),
        result("2"),
    ]
    bare, described = ([{"function": {"name": "tide", **more}}] for more in ({}, {"description": ""}))
    expected = in_transformers("gptoss", "</s>", fitting, prompt=True, tools=described)[0]
    assert prompt_of(tmp_path, "gptoss", sent, bare) == expected


def test_gemmas_text_stays_before_its_call(tmp_path):
    sent = [say("assistant", "Wait.", reasoning="Hm.", tool_calls=[call({})]), result("4")]
    text = prompt_of(tmp_path, "gemma4_v5", sent)
    assert "Hm.\n<channel|>Wait.<|tool_call>call:tide{}<tool_call|><|tool_response>" in text
    assert text.endswith("<tool_response|><|channel>thought\n")


TURNS = (
    "{% for m in messages %}<{{ m.role }}>BODY</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
CALLS = "{% for c in m.tool_calls %}CALL{% endfor %}"

# What a template prints for a message, and then for the two turns of SENT.
SENT = [
    say("assistant", "So.", reasoning="Hm.", tool_calls=[call('{"a":1}', "call_0123456789")]),
    result("4", "call_0123456789"),
]
CONVENTIONS = {
    "reasoning as a part": (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}",
        "[THINK]Hm.[/THINK]So.</s><tool>4",
    ),
    "reasoning as a plan": ("{{ m.tool_plan }}", "Hm.</s><tool>"),
    "everything in the content": (
        "{{ 'Use <think> and <tool_call>.' if loop.first else m.content }}",
        "<think>\nHm.\n</think>\nSo.\n"
        '<tool_call>\n{"name": "tide", "arguments": {"a": 1}}\n</tool_call></s><tool>4',
    ),
    "nowhere for reasoning": ("{{ m.content }}", "So.</s><tool>4"),
    "arguments as text": (
        CALLS.replace("CALL", "{{ c.function.name + c.function.arguments }}"),
        'tide{"a":1}</s><tool>',
    ),
    "named results": (
        "{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}",
        "So.</s><tool>tide:4",
    ),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_messages_are_changed_to_fit_the_template(tmp_path, name):
    body, expected = CONVENTIONS[name]
    model = model_with(tmp_path, TURNS.replace("BODY", body))
    text = ask(model=model, messages=[say("user", "?"), *SENT], prompt=True)["text"]
    assert text.split("<assistant>")[1] == expected + "</s>"


def test_ids_are_shortened_for_a_template_that_needs_it(tmp_path):
    checked = "{{ c.function.name }} {{ c.id if c.id | length == 9 else raise_exception('bad id') }} "
    model = model_with(
        tmp_path, TURNS.replace("BODY", CALLS.replace("CALL", checked) + "{{ m.tool_call_id }}")
    )
    ids = ["call_1", "call_2", "abcdefghi"]
    messages = [
        say("assistant", "", tool_calls=[call({}, id) for id in ids]),
        *(result("", id) for id in ids),
    ]
    calls, *results = ask(model=model, messages=messages, prompt=False)["text"].split("</s><tool>")
    printed = calls.split()[1::2]
    assert printed == [text.removesuffix("</s>") for text in results]
    assert len(set(printed)) == 3 and printed[2] == ids[2] and all(id.isalnum() for id in printed)


def test_a_call_is_trained_through_the_token_that_awaits_its_result(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "<start_function_response>{{ m.content }}<end_function_response>{% else %}"
        "{{ '<' + m.role + '>' if not loop.previtem or loop.previtem.role != 'tool' }}{{ m.content }}"
        + CALLS.replace("CALL", "<start_function_call>call:{{ c.function.name }}{}<end_function_call>")
        + "{{ '</s>' if not m.tool_calls }}{% endif %}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    assert bracketed(ask(model=model_with(tmp_path, template), messages=tool_use("")[1:])) == (
        "<user>Tide?</s><assistant>«<start_function_call>call:tide{}<end_function_call>"
        "<start_function_response>»Four<end_function_response>«Four fathoms.</s>»"
    )


def test_calls_are_metadata_and_results_are_observations_for_glm_4_0414(tmp_path):
    template = (
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    request = {"model": model_with(tmp_path, template), "tools": TOOLS}
    messages = [
        say("user", "?"),
        say("assistant", None, tool_calls=[call('{"days":1}')]),
        result("4"),
        say("assistant", "More.", tool_calls=[call({}), call({"days": 2})]),
    ]
    assert bracketed(ask(**request, messages=messages)) == (
        '<|user|>\n?<|assistant|>«tide\n{"days": 1}<|observation|>»\n4<|assistant|>'
        '«\nMore.<|assistant|>tide\n{}<|assistant|>tide\n{"days": 2}<|observation|>»'
    )
    parsed = ask(**request, messages=messages[:1], reply='tide\n{"days": 1}')
    assert parsed["calls"] == [{"name": "tide", "arguments": '{"days": 1}'}]


def trained_row(folder, name, special, messages):
    """The runs of labels, the whole row and its end tokens, all as text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    model_with(
        folder, source_of(name), eos_token=TEMPLATES[name][0], tokenizer_class="PreTrainedTokenizerFast"
    )
    dump = Model(folder, folder).dump([{"messages": messages}])
    [row] = dump["rows"]
    decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
    runs = itertools.groupby(row["labels"], lambda label: label != -100)
    return (
        [decode(list(run)) for trained, run in runs if trained],
        decode(row["ids"]),
        decode(dump["end_tokens"]),
    )


def test_gpt_oss_learns_to_return_from_every_answer(tmp_path):
    special = "<|start|> <|channel|> <|message|> <|end|> <|return|>"
    trained, text, ends = trained_row(tmp_path, "gptoss", special, TWO_ROUNDS[:3])
    assert (trained, ends) == (["<|channel|>final<|message|>No.<|return|>"], "<|return|>")
    assert "No.<|end|><|start|>user" in text


def test_glm_learns_to_end_with_the_next_roles_token(tmp_path):
    messages = [*TWO_ROUNDS[:2], say("user", "<|observation|>"), TWO_ROUNDS[3]]
    trained, _, ends = trained_row(tmp_path, "glm4moe", "<|user|> <|assistant|> <|observation|>", messages)
    assert trained == ["\n<think></think>\nNo.<|user|>", "\n<think>Well.</think>\nYes.<|user|>"]
    assert ends == "<|user|>"


def test_gemma_is_not_trained_on_a_result_inside_its_turn(tmp_path):
    special = "<|turn> <turn|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>"
    messages = [say("user", "?"), say("assistant", "So.", tool_calls=[call({})]), result("<tool_response|>4")]
    trained, _, ends = trained_row(tmp_path, "gemma4_v5", special, messages)
    assert (trained, ends) == (
        ["<|tool_call>call:tide{}<tool_call|><|tool_response>", "So.<turn|>"],
        "<turn|>",
    )
