"""The files beside tokenizer.json: Shoal and AutoTokenizer give the same ids for what it reads and writes."""

import base64
import copy
import functools
import json
import shutil

import pytest
from runs import shoal
from test_tokenizer import ask_shoal
from tiny_models import tiny_model, write_rows
from tiny_tokenizers import FAMILIES, HARD_TEXTS
from transformers import AutoTokenizer

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}


@functools.cache
def tokenizer_file(family):
    return FAMILIES[family]()


def write_tokenizer(folder, family, **files):
    for name, contents in {"tokenizer": tokenizer_file(family), **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def ids_in_transformers(folder, texts):
    return AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False)["input_ids"]


LISTED = {
    "5001": {"content": "<|buoy|>", "special": True, "rstrip": True},
    "5000": {"content": "kelp", "special": False},
    "7": {"content": "<right>", "special": True, "rstrip": False},
}
NAMED = {
    "pad_token": "<pad>",
    "eos_token": {"__type": "AddedToken", "content": "<|buoy|>"},
    "fog_token": "<fog>",
}
SPELLINGS = {
    "decoder": {"tokenizer_config": GENERIC | {"added_tokens_decoder": LISTED, "pad_token": "<pad>"}},
    "named": {"tokenizer_config": GENERIC | NAMED | {"additional_special_tokens": ["kelp", "the"]}},
    "older files": {
        "tokenizer_config": GENERIC,
        "added_tokens": {"<fog>": 5001, "kelp": 5000},
        "special_tokens_map": {"unk_token": {"content": "<pad>", "lstrip": True}, "bos_token": "<|buoy|>"},
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("family", ["qwen", "llama2"])
def test_tokens_that_tokenizer_json_lacks_are_added(tmp_path, family, spelling):
    folder = write_tokenizer(tmp_path, family, **SPELLINGS[spelling])
    texts = ["a<|buoy|>  b <pad><fog> kelp,kelps other <right>  c", *HARD_TEXTS]
    assert ask_shoal(folder, texts)["plain"] == ids_in_transformers(folder, texts)


@pytest.mark.parametrize(
    ("architecture", "family", "tokenizer_class"),
    [
        ("llama_tied", "falcon", "GPT2Tokenizer"),
        ("llama_tied", "llama2", "LlamaTokenizerFast"),
        ("gpt2", "falcon", None),
        ("qwen2", "falcon", "PreTrainedTokenizerFast"),
        ("qwen2", "qwen", "Qwen2Tokenizer"),
        pytest.param("gemma3_text", "gemma", "GemmaTokenizer", marks=pytest.mark.exhaustive),
        pytest.param("gemma4", "gemma", "GemmaTokenizer", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5", "qwen3_5", "Qwen2Tokenizer", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5", "qwen", "Qwen2Tokenizer", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_text", "qwen3_5", "Qwen2Tokenizer", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_moe_text", "falcon", "PreTrainedTokenizerFast", marks=pytest.mark.exhaustive),
        pytest.param("cohere2", "cohere", "CohereTokenizer", marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", "gpt_oss", "PreTrainedTokenizerFast", marks=pytest.mark.exhaustive),
        pytest.param("olmoe", "opt", "GPTNeoXTokenizer", marks=pytest.mark.exhaustive),
    ],
)
def test_results_give_the_ids_of_training(tmp_path, architecture, family, tokenizer_class):
    end = next(token["id"] for token in tokenizer_file(family)["added_tokens"] if token["content"] == "</s>")
    base = shutil.copytree(tiny_model(architecture, vocab_size=1501, eos_token_id=end), tmp_path / "base")
    named = {"tokenizer_class": tokenizer_class, "eos_token": "</s>", "unk_token": None, "pad_token": None}
    write_tokenizer(base, family, **({"tokenizer_config": named} if tokenizer_class else {}))
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "total:  42"}])
    shoal("train", "--model", base, "--data", data, "--output", tmp_path / "out")
    shoal("export", base, tmp_path / "exported")
    trained = ask_shoal(base, HARD_TEXTS)["plain"]
    for result in (tmp_path / "out", tmp_path / "exported"):
        assert ids_in_transformers(result, HARD_TEXTS) == trained
        assert ask_shoal(result, HARD_TEXTS)["plain"] == trained
        assert AutoTokenizer.from_pretrained(result).eos_token_id == end


@pytest.mark.exhaustive
@pytest.mark.parametrize(("version", "is_fixed"), [("4.50.0", True), ("5.0.0", False)])
def test_mistrals_pattern_is_fixed_where_transformers_fixes_it(tmp_path, version, is_fixed):
    file = copy.deepcopy(tokenizer_file("llama3"))
    vocabulary = file["model"]["vocab"]
    vocabulary |= {f"unused{id}": id for id in range(len(vocabulary), 100_001)}
    file["added_tokens"] = []
    config = {"model_type": "mistral3", "transformers_version": version}
    unfixed = ask_shoal(write_tokenizer(tmp_path, "llama3", tokenizer=file), HARD_TEXTS)["plain"]
    settings = GENERIC | {"fix_mistral_regex": True}
    write_tokenizer(tmp_path, "llama3", tokenizer=file, tokenizer_config=settings, config=config)
    ids = ask_shoal(tmp_path, HARD_TEXTS)["plain"]
    assert ids == ids_in_transformers(tmp_path, HARD_TEXTS)
    assert (ids != unfixed) == is_fixed


def test_the_remedy_for_a_lone_tekken_json_works(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b"the"]
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", "default_num_special_tokens": len(special)},
        "vocab": [
            {"rank": at, "token_bytes": base64.b64encode(one).decode()} for at, one in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": at, "token_str": one, "is_control": True} for at, one in enumerate(special)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    with pytest.raises(AssertionError) as refusal:
        ask_shoal(tmp_path)
    exec(str(refusal.value).partition("run in Python: ")[2].splitlines()[0])
    assert ask_shoal(tmp_path, ["the"])["plain"] == [[len(special) + tokens.index(b"the")]]
