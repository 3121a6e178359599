"""Replies under a JSON schema, from a model with random weights, judged by `jsonschema` and pydantic."""

import datetime
import enum
import functools
import json
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
import tokenizers
from conftest import driver
from generations import TEMPLATE, generate, lines_of, run, with_defaults
from pydantic import Field
from random_schemas import Schemas
from tiny_models import tiny_model
from tiny_tokenizers import FAMILIES as TOKENIZERS
from user_jobs import succeed

FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
PAIR = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
}


class Talker:
    """A model that has more logits than its tokenizer has ids."""

    def __init__(self, family, folder):
        self.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZERS[family]()))
        self.end = self.tokenizer.token_to_id("</s>")
        model = tiny_model("llama_biased", vocab_size=1501, max_position_embeddings=999)
        self.folder = with_defaults(model, folder, eos_token_id=self.end)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)

    def id_of(self, character):
        found = self.tokenizer.token_to_id(character)
        return found if found is not None else self.tokenizer.token_to_id(f"<0x{ord(character):02X}>")

    def answer(self, rows, *flags):
        """It leans towards closing what it has opened, or few replies would end."""
        biases = {self.id_of('"'): 5, self.id_of("]"): 1, self.id_of("}"): 1, self.id_of("@"): 2, self.end: 2}
        settings = {"prompt": "a", "logit_bias": biases, "top_k": 0, "seed": 1, "max_new_tokens": 300}
        return generate(self.folder, [settings | row for row in rows], *flags)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return functools.cache(lambda family="llama3": Talker(family, tmp_path_factory.mktemp(family) / "model"))


@pytest.mark.parametrize(
    ("family", "seeds"),
    [
        ("llama3", range(300)),
        ("llama2", range(300, 360)),
        pytest.param("gemma", range(1000, 1800), marks=pytest.mark.exhaustive),
    ],
)
def test_every_reply_that_stops_is_valid(talker, family, seeds):
    schemas = [Schemas(seed).document() for seed in seeds]
    replies = talker(family).answer([{"json_schema": schema} for schema in schemas])
    stopped = [
        (schema, one) for schema, one in zip(schemas, replies, strict=True) if one["finish_reason"] == "stop"
    ]
    assert len(stopped) > 0.8 * len(schemas)
    assert all(one["finish_reason"] == "stop" or one["generated_length"] == 300 for one in replies)
    for schema, reply in stopped:
        jsonschema.Draft202012Validator(schema, format_checker=FORMATS).validate(
            json.loads(reply["generated_text"])
        )


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=100)
    friend: "Dog | None" = None


class Visit(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    owner: str = Field(min_length=1, max_length=40, description="Who came")
    code: str = Field(pattern=r"^[A-Z]+-\d+$", max_length=8)
    colour: Colour = Field(description="Of the collar")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    day: datetime.date
    moment: datetime.datetime
    stay: datetime.timedelta
    number: uuid.UUID
    place: tuple[int, float]
    doses: dict[Colour, pydantic.PositiveInt]
    notes: list[str] = Field(default=[], max_length=2)
    anything: Any = None


def test_pydantic_accepts_the_replies(talker, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(Visit.model_json_schema()))
    replies = talker().answer([{"max_new_tokens": 900}] * 12, "--json-schema", tmp_path / "schema.json")
    visits = [
        Visit.model_validate_json(one["generated_text"]) for one in replies if one["finish_reason"] == "stop"
    ]
    assert len(visits) > 8 and {type(visit.pet) for visit in visits} == {Cat, Dog}


def test_other_settings_yield_to_the_schema(talker):
    model = talker()
    quote = model.id_of('"')
    settings = [
        {"min_new_tokens": 200},
        {"ignore_eos": True},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 50},
        {"suppress_tokens": [quote, model.end], "bad_words_ids": [[model.id_of(":")]]},
        {"stop_strings": [",", "}", '"b']},
        {"eos_token_id": [model.id_of("e"), model.end], "json_schema": {"enum": ["e", "a"]}},
        {"json_schema": json.dumps(PAIR)},
    ]
    rows = [{"json_schema": PAIR} | own for own in settings]
    digits = {"type": "integer", "minimum": 10}
    ones = {"json_schema": digits, "logit_bias": {model.id_of("1"): 100}}
    rows += [ones | {"stop_strings": ["1"]}, ones | {"min_new_tokens": 9, "max_new_tokens": 9}]
    rows += [
        {"json_schema": PAIR, "max_new_tokens": 3, "forced_eos_token_id": model.end},
        {"max_new_tokens": 9},
    ]
    *whole, stopped, long, cut, free = model.answer(rows)
    for row, reply in zip(rows, whole, strict=False):
        assert reply["finish_reason"] == "stop", row
        schema = row["json_schema"]
        jsonschema.validate(json.loads(reply["generated_text"]), PAIR if isinstance(schema, str) else schema)
    assert (stopped["generated_text"], stopped["finish_reason"]) == ("11", "stop")
    assert long["generated_text"] == "1" * 9
    assert cut["finish_reason"] == "length" and model.end not in cut["token_ids"]
    assert free == model.answer([{"max_new_tokens": 9}] * 11)[-1]  # It is the prompt's eleventh sample.


def test_the_schema_starts_after_reasoning(talker, tmp_path):
    model = talker()
    (tmp_path / "template").write_text(TEMPLATE + "<think>\n{# </think> #}")
    spelled = [model.id_of(character) for character in "</think>"]
    # Each character of the marker leads to the next.
    biases = [[spelled[:1], 4.0], *([spelled[:end], 50.0] for end in range(2, len(spelled) + 1))]
    rows = [{"json_schema": PAIR, "sequence_bias": biases}] * 4
    replies = model.answer(rows, "--chat", "--chat-template", tmp_path / "template")
    parts = [reply["generated_text"].split("</think>") for reply in replies]
    assert any(reasoning for reasoning, _ in parts)
    for _, answer in parts:
        jsonschema.validate(json.loads(answer), PAIR)


def test_the_library_takes_a_schema(talker):
    reply = succeed(driver("generate_json"), talker().folder, json.dumps(PAIR))
    jsonschema.validate(json.loads(reply), PAIR)


def test_a_refused_schema_names_its_place(talker, tmp_path):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    _, errors = run(talker().folder, "--prompt", "a", "--json-schema", tmp_path / "schema.json", exit_code=2)
    assert 'schema.json": at "#/properties/tags/uniqueItems"' in errors
    rows = lines_of([{"prompt": "a"}, {"prompt": "a", "json_schema": schema}])
    _, errors = run(talker().folder, "--prompts", "/dev/stdin", stdin=rows, exit_code=2)
    assert "line 2" in errors and "uniqueItems" in errors
