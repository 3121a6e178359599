"""Small tokenizers of every kind, and texts that are hard for them."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35_WORDS = QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


def words_by_case(suffix, digits):
    """gpt-oss, Mistral and Cohere also end a word where a capital follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{word}{suffix}" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


O200K_WORDS = words_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")
DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True),
    AddedToken("<s><s>x", special=True),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("two words", single_word=True, normalized=True),
    AddedToken("cafe\u0301", normalized=True),
    AddedToken("\t\t", normalized=False),
    AddedToken("<日本>", normalized=False),
]

HARD_TEXTS = [
    "",
    " ",
    "a",
    " Hello,  world!   ",
    "The tokens of the text, then the other tokens: 1234567 and 3.14159 or ٣٤٥ ²³ ½ Ⅷ.",
    "I'm sure they'LL say it'ſ 'K 'tis DON'T ’s",
    "line\r\n\r\n  indented\n\n\n\t\t\tcode();  \n ",
    "a\x85b\xa0c\x1cd\u180ee\u2028f\u3000g\u200bh\x0bi\ufeffj",
    "\x00\x01\x04\x7f\xad nul \ufffd \U0010ffff",
    "café cafe\u0301 A\u030a \u212b q\u0323\u0307 q\u0307\u0323 \u0958 \u0344 \u0f73 \u0b47\u0b3e",
    "한국어 \u1112\u1161\u11ab \uac00\u11a8 \uac00\u11a7 \u1100\u0301\u1161",
    "日本語のテキスト、中文。Привет, мир! مرحبا नमस्ते",
    "👩‍👩‍👧‍👦 🇫🇷 👍🏽",
    "▁marker ▁▁ Ġ <0x41> aaaaaaaaaaaaaaaaa",
    "<s>a</s> b <s><s><s>x<s",
    "a \u3000<left> \n<right>\xa0 b <both> <both>  <left><right> \t\t c",
    "word words sword _word word\u200d ⓐword word² 1word (word) two words, two wordsy",
    "<|im_start|>user\nHi<|im_end|>\n<|endoftext|> <|start_of_role|>x<|end_of_text|>",
]

# Scripts, marks, spaces, symbols and emoji, all known to the oldest Oniguruma and utf8proc in use.
BLOCKS = [(0, 0x7F), (0x80, 0x24F), (0x300, 0x52F), (0x591, 0x6FF), (0x900, 0x97F), (0x1100, 0x11FF)]
BLOCKS += [(0x1DC0, 0x2BFF), (0x3000, 0x30FF), (0x4E00, 0x4E3F), (0xAC00, 0xAC3F), (0x1F300, 0x1F64F)]
FRAGMENTS = [token.content for token in ADDED] + " ".join(HARD_TEXTS).split(" ")
FRAGMENTS += [" ", "  ", "\n", "\r\n", "\t", "'s", "the", "12"] * 8


def random_texts(seed, count):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.6:
            return rng.choice(FRAGMENTS)
        first, last = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 4)))

    return ["".join(fragment() for _ in range(rng.randint(1, 14))) for _ in range(count)]


def train(pre_tokenizer, decoder, normalizer=None, template=None, alphabet=(), reserved=(), **model):
    """A small tokenizer, whose alphabet is too small for the test texts unless it is given."""
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=1200, limit_alphabet=256, initial_alphabet=list(alphabet), show_progress=False
    )
    tokenizer.train_from_iterator(HARD_TEXTS * 3 + random_texts(0, 150), trainer)
    file = json.loads(tokenizer.to_str())
    for token in reserved:
        file["model"]["vocab"].setdefault(token, len(file["model"]["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens(ADDED)
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        steps = [processors.ByteLevel(), processors.TemplateProcessing(single=template, special_tokens=ids)]
        tokenizer.post_processor = processors.Sequence(steps)
    return json.loads(tokenizer.to_str())


def byte_level(*steps, **options):
    return train(
        pre.Sequence(list(steps)), decoders.ByteLevel(), alphabet=pre.ByteLevel.alphabet(), **options
    )


def split_by(*patterns, **options):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(*(pre.Split(Regex(pattern), "isolated") for pattern in patterns), to_bytes, **options)


def sentencepiece(pre_tokenizer, normalizer=None, byte_count=256, fuse_unk=True):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(byte_count))]
    options = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": fuse_unk, "reserved": reserved}
    return train(pre_tokenizer, decoders.Sequence(steps), normalizer, "<s> $A", **options)


def gemma():
    file = sentencepiece(pre.Split(" ", "merged_with_previous"), normalizers.Replace(" ", "▁"))
    del file["decoder"]["decoders"][-1]  # It adds no space before a text, so it strips none.
    return file


def llama3():
    file = split_by(LLAMA3_WORDS, template="<s> $A", ignore_merges=True)
    del file["model"]["merges"][::3]  # Leaves tokens that only ignore_merges can reach.
    return file


def gpt2_as_old_files_spell_it():
    file = byte_level(pre.ByteLevel(add_prefix_space=False))
    file["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    file["model"] = {
        "vocab": file["model"]["vocab"],
        "merges": [" ".join(m) for m in file["model"]["merges"]],
    }
    return file


def shuffled_merges():
    file = sentencepiece(pre.Metaspace(split=False))
    merges = file["model"]["merges"]
    merges += merges[:50]
    random.Random(0).shuffle(merges)
    return file


FAMILIES = {
    "qwen": lambda: split_by(QWEN_WORDS, normalizer=normalizers.NFC()),
    "qwen3_5": lambda: split_by(QWEN35_WORDS, normalizer=normalizers.NFC()),
    "llama3": llama3,
    "gpt_oss": lambda: split_by(O200K_WORDS, ignore_merges=True),
    "deepseek": lambda: split_by(
        r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK_WORDS, normalizer=normalizers.Sequence([])
    ),
    "cohere": lambda: split_by(r"\d{1,3}(?=(?:\d{3})*\b)", O200K_WORDS, template="<s> $A"),
    "gpt2": gpt2_as_old_files_spell_it,
    "opt": lambda: byte_level(pre.ByteLevel(add_prefix_space=True), template="</s> $A </s> <s>"),
    "llama2": lambda: sentencepiece(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": gemma,
    "falcon": lambda: byte_level(
        pre.Punctuation("contiguous"),
        pre.ByteLevel(add_prefix_space=False),
        pre.Digits(individual_digits=False),
        pre.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ),
    "shuffled_merges": shuffled_merges,
    "fused_unknowns": lambda: sentencepiece(pre.Metaspace(prepend_scheme="never"), byte_count=0),
    "single_unknowns": lambda: sentencepiece(pre.Metaspace(), byte_count=0, fuse_unk=False),
    "metaspace_decoder": lambda: train(pre.Metaspace(), decoders.Metaspace(), unk_token="a"),
    "no_decoder": lambda: train(pre.Digits(individual_digits=True), None, unk_token="a"),
}
