"""Text files are read as Python reads them, or refused with the line."""

import json
import subprocess

import pytest
from conftest import driver, hub_model

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def read(folder, data, template=b""):
    model = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ("*.json",))
    (folder / "rows.json").write_bytes(data)
    (folder / "given.jinja").write_bytes(template or TEMPLATE.encode())
    files = [folder / "given.jinja", "responses", folder / "rows.json"]
    command = [driver("dump_data"), "samples", model, "512", *files]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def texts_of(result):
    assert result.returncode == 0, result.stderr
    return [row["marked"] for row in json.loads(result.stdout)["rows"]]


def test_loose_json_is_read(tmp_path):
    data = b'[{"text": "Fog.", "rating": NaN, "range": [-Infinity, 1e999]}, {"text": "pier\ttide"}]'
    strict = json.dumps([{"text": row["text"]} for row in json.loads(data, strict=False)])
    assert texts_of(read(tmp_path, data)) == texts_of(read(tmp_path, strict.encode()))


def test_half_a_character_matters_only_where_it_is_read(tmp_path):
    """Cutting a title short in JavaScript leaves the first half of an emoji, which Python reads."""
    rows = [{"title": title, "text": "Fog 🌫 \\ud83d."} for title in ("a\ud83d", "\udc1f\t\ud83d🌫", "")]
    assert texts_of(read(tmp_path, json.dumps(rows).encode())) == [
        *texts_of(read(tmp_path, json.dumps(rows[-1]).encode()))
    ] * len(rows)
    for row in (
        {"text": "a\ud83d"},
        {"text": "a", "\ud83d": 1},
        {"messages": [{"role": "user", "content": "a", "name": "\ud83d"}]},
    ):
        result = read(tmp_path, json.dumps(row).encode())
        assert (result.returncode, "half of a surrogate pair" in result.stderr) == (2, True), row
    assert '"context"' in read(tmp_path, rb'{"prompt": "a", "completion": "b", "context": "\ud83d"}').stderr


def test_long_integers_keep_their_digits(tmp_path):
    arguments = {"invoice": 10**20 + 1, "unsigned": 2**64 - 1, "debts": [-(2**63) - 1, -(7**400)]}
    rows = []
    for written in (arguments, json.dumps(arguments)):
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": "invoice", "arguments": written}}]}
        rows.append({"messages": [{"role": "user", "content": "Pay"}, reply]})
    texts = texts_of(read(tmp_path, json.dumps(rows).encode()))
    assert [json.dumps(arguments) in text for text in texts] == [True, True]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"data": '{"text": "a"}\n{"text": "\ud83d"}'.encode("utf-16", "surrogatepass")},
            'rows.json" line 2: the text is not UTF-16',
        ),
        ({"data": '{"text": "a"}'.encode("utf-16-le")}, "no byte-order mark"),
        (
            {"data": b'{"text": "a"}', "template": "a\n\n\udc1f".encode("utf-16", "surrogatepass")},
            'given.jinja" line 3: the text is not UTF-16',
        ),
    ],
)
def test_bad_bytes_are_neither_guessed_nor_replaced(tmp_path, files, message):
    assert message in read(tmp_path, **files).stderr
