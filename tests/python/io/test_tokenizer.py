"""Shoal's tokenizer against the `tokenizers` library, loading the same file."""

import itertools
import json
import random
import subprocess
import unicodedata

import pytest
from conftest import driver, hub_model
from tiny_tokenizers import (
    FAMILIES,
    HARD_TEXTS,
    random_texts,
    sentencepiece,
)
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre


def ask_shoal(folder, texts=(), ids=()):
    request = json.dumps({"texts": texts, "ids": ids})
    command = [driver("tokenizer_driver"), folder]
    result = subprocess.run(command, input=request, capture_output=True, encoding="utf-8", timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def save(file, folder):
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


def load_reference(folder):
    """Shoal never trims the spaces off a token's offsets."""
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    return Tokenizer.from_str(text.replace('"trim_offsets": true', '"trim_offsets": false'))


def assert_same_offsets(text, tokens, encoding):
    byte_at = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    for (_, begin, end), (first, last), sequence in zip(
        tokens, encoding.offsets, encoding.sequence_ids, strict=True
    ):
        if sequence is None:
            assert begin == end, text
        else:
            assert (begin, end) == (byte_at[first], byte_at[last]), text


def assert_matches(folder, texts, has_exact_offsets=lambda text: True):
    reference = load_reference(folder)
    size = reference.get_vocab_size()
    encodings = [reference.encode(text) for text in texts]
    rng = random.Random(2)
    id_lists = [encoding.ids for encoding in encodings]
    id_lists += [[rng.randrange(size + 20) for _ in range(8)] for _ in range(100)]
    id_lists += [rng.sample(ids, len(ids) // 2) for ids in id_lists[:100]]  # Cuts characters apart.
    reply = ask_shoal(folder, texts, id_lists)

    for text, encoding, tokens, plain in zip(texts, encodings, reply["tokens"], reply["plain"], strict=True):
        assert [token[0] for token in tokens] == encoding.ids, text
        assert plain == reference.encode(text, add_special_tokens=False).ids, text
        if has_exact_offsets(text):
            assert_same_offsets(text, tokens, encoding)
    for ids, text in zip(id_lists, reply["decoded"], strict=True):
        assert text == reference.decode(ids, skip_special_tokens=False), ids
    added = reference.get_added_tokens_decoder()
    assert reply.get("special", []) == sorted(id for id, token in added.items() if token.special)
    assert reply["size"] == size
    return reply


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    # `tokenizers` maps a composed character to its first part alone, and Shoal to all of them.
    def has_exact_offsets(text):
        return not family.startswith("qwen") or unicodedata.is_normalized("NFC", text)

    assert_matches(save(FAMILIES[family](), tmp_path), HARD_TEXTS + random_texts(1, 400), has_exact_offsets)


@pytest.mark.parametrize(
    ("name", "end_token"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
        ("openai-community/gpt2", 50256),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 0),
        pytest.param("HuggingFaceTB/SmolLM3-3B", 128012, marks=pytest.mark.heavy),
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", 100257, marks=pytest.mark.heavy),
        pytest.param("EleutherAI/pythia-160m", 0, marks=pytest.mark.heavy),
    ],
)
def test_published_tokenizer(name, end_token):
    folder = hub_model(name, ["*.json"])
    reference = load_reference(folder)

    # Some vocabularies lack a few bytes. Both sides drop those, but `tokenizers` then shifts its offsets.
    def has_exact_offsets(text):
        return reference.decode(reference.encode(text).ids, skip_special_tokens=False) == text

    reply = assert_matches(folder, HARD_TEXTS + random_texts(1, 1000), has_exact_offsets)
    assert reply["end_token"] == end_token


@pytest.fixture(scope="module")
def unsplit():
    """A tokenizer that learned merges across every kind of boundary, so that each cut shows."""
    return sentencepiece(None)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
)
@pytest.mark.parametrize("pattern", [{"String": " "}, {"Regex": r"[aeo\s]|\d*"}], ids=["string", "regex"])
def test_split(pattern, behavior, invert, unsplit, tmp_path):
    split = {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}
    assert_matches(save(unsplit | {"pre_tokenizer": split}, tmp_path), HARD_TEXTS + random_texts(1, 30))


def test_replace_by_regex(unsplit, tmp_path):
    steps = [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"[\r\n]"), "")]
    tokenizer = Tokenizer.from_str(json.dumps(unsplit))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first")
    folder = save(json.loads(tokenizer.to_str()), tmp_path)
    assert_matches(folder, HARD_TEXTS + random_texts(1, 200), lambda text: "  " not in text)


def test_unknown_characters_among_fallback_bytes(tmp_path):
    folder = save(sentencepiece(pre.Metaspace(), byte_count=0xE0), tmp_path)
    assert_matches(folder, HARD_TEXTS + random_texts(1, 200), lambda text: False)


def test_added_tokens_are_numbered_on_from_the_vocabulary(unsplit, tmp_path):
    first = unsplit["added_tokens"][0]
    added = [first | {"content": "<far>", "id": 9000}, first, first | {"content": "<taken>", "id": 3}]
    assert_matches(save(unsplit | {"added_tokens": added}, tmp_path), ["<taken>a<far><s>"])


def characters(categories):
    """Those of this Python's tables whose general category starts with one of the given letters."""
    return [c for c in map(chr, range(0x30000)) if unicodedata.category(c)[0] in categories]


def assert_same_ids(file, folder, samples):
    texts = ["".join(samples[at : at + 20]) for at in range(0, len(samples), 20)]
    reference = load_reference(save(file, folder))
    for text, ids in zip(texts, ask_shoal(folder, texts)["plain"], strict=True):
        assert ids == reference.encode(text, add_special_tokens=False).ids, ascii(text)


def test_nfc_of_every_mark_and_composite(unsplit, tmp_path):
    composites = [c for c in characters("LMNPSZ") if not unicodedata.is_normalized("NFD", c)]
    samples = [c + unicodedata.normalize("NFD", c) for c in composites]
    samples += [f"a\u0345{mark}\u0334{mark}\u0301" for mark in characters("M")]
    assert_same_ids(unsplit | {"normalizer": {"type": "NFC"}}, tmp_path, samples)


def test_every_punctuation_mark(unsplit, tmp_path):
    removal = {"type": "Punctuation", "behavior": "Removed"}
    assert_same_ids(unsplit | {"pre_tokenizer": removal}, tmp_path, characters("PSM"))
