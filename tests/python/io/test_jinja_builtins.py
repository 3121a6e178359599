"""Every filter, test and method that jinja2 and Python list, on many kinds of value."""

import itertools
import random

import jinja2
import pytest
from chat_driver import HELLO, ask_all, model_with
from transformers.utils.chat_template_utils import render_jinja_template

TEXTS = [
    *["", " ", "a", "42", " -1_0 ", "0x1F", "1.5e3", "nan", "٤٢", "²", "½", "A1", "Ab Cd", "x_1"],
    "  héllo, WÖRLD-wide (it's) 😀\u3000\n",
    "ǆß ﬁn İ ΟΔΟΣ a,b,,a",
    "one\ttwo\r\n\n  three\x0bfour\u2028",
    '<p class="a">x &amp; y&#33;<!-- <b> --> AT&T</p> <',
    "see (www.a.org/b_(c)), http://1.2.3.4:80. <me@b.co> mailto:a@b.c ab.info tel:1 https://[::1]/x a.b",
    "%s of %s",
]
NUMBERS = [0, 1, -7, 25, 1234567, 2.5, -0.04, 2.675, 1e21, True, None]
PEOPLE = [{"name": "bo", "age": 7}, {"name": "Al", "age": 9}, {"name": "BO", "age": 3, "pet": "cat"}]
CONTAINERS = [
    *[[], {}, [3, 1, 2, 1, 5], ["b", "A", "a", "B"], [["k", 1], ["é &", "/"]], PEOPLE],
    {"b": 1, "A": None, "<": 'say "x"'},
    {"z": PEOPLE, "long": "many words " * 12 + "\nand more", "a": [list(range(40))]},
]
VALUES = TEXTS + NUMBERS + CONTAINERS

# Most names are also tried without arguments.
FILTER_ARGUMENTS = {
    "attr": ["'b'", "name='real_name'"],
    "batch": ["2", "linecount=3, fill_with='-'"],
    "center": ["7", "width=8"],
    "default": ["'x'", "default_value=1, boolean=true"],
    "dictsort": ["true", "reverse=true", "by='value'"],
    "filesizeformat": ["binary=true"],
    "float": ["default='none'"],
    "format": ["1, 'b'", "a=1"],
    "groupby": ["'name'", "'name', case_sensitive=true", "attribute='pet', default='none'", "0"],
    "indent": ["2, true", "width='> ', blank=true", "first=true, blank=true"],
    "int": ["-1", "base=16", "default=none, base=0", "base=2"],
    "join": ["', '", "d=1, attribute='name'", "attribute=0"],
    "map": ["'upper'", "attribute='pet', default='-'", "'int', base=16", "'map', 'string'", "attribute='0'"],
    "max": ["true", "attribute='age'"],
    "min": ["case_sensitive=true", "attribute='name'"],
    "reject": ["'>', 1", "'string'"],
    "rejectattr": ["'pet'", "'age', 'lessthan', 5"],
    "replace": ["'a', 1", "old='', new='-', count=2"],
    "round": ["2", "-1", "none", "precision=1, method='ceil'", "method='floor'"],
    "select": ["'odd'", "'in', 'ab'", "'divisibleby', num=3"],
    "selectattr": ["'pet', 'defined'", "'name', 'upper'"],
    "slice": ["2", "slices=3, fill_with=0"],
    "sort": ["true", "case_sensitive=true", "attribute='name,age'", "reverse=true, attribute='name'"],
    "sum": ["'age'", "start=0.5", "start=[]"],
    "tojson": ["true", "indent=1", "indent='\t', sort_keys=true", "separators=';='"],
    "trim": ["' a'", "chars=none"],
    "truncate": ["9", "9, true", "length=12, end='…', leeway=0"],
    "unique": ["true", "attribute='name'"],
    "urlize": ["9, true", "target='_top', rel='z a', extra_schemes=['tel:']"],
    "wordwrap": ["7", "3, false", "width=9, wrapstring='|', break_on_hyphens=false"],
    "xmlattr": ["autospace=false"],
}
TEST_ARGUMENTS = ["1", "'a'", "none", "[1, 'a']"]
SEARCHES = ["'a'", "''", "',', 3", "'', 2, 1", "'a', -3, 99", "'l', none, -9"]
SPLITS = ["','", "',', 1", "none, 1", "sep=',,'", "maxsplit=0"]
METHOD_ARGUMENTS = {
    **dict.fromkeys(["count", "index"], (*SEARCHES, "1", "1, 2", "1, -2, -1")),
    **dict.fromkeys(["find", "rfind", "rindex"], SEARCHES),
    **dict.fromkeys(["startswith", "endswith"], (*SEARCHES, "('4', 'a')")),
    **dict.fromkeys(["split", "rsplit"], SPLITS),
    **dict.fromkeys(["center", "ljust", "rjust"], ("5", "6, 'é'", "-1")),
    **dict.fromkeys(["partition", "rpartition", "removeprefix", "removesuffix"], ("'a'", "','", "'  '")),
    **dict.fromkeys(["strip", "lstrip", "rstrip"], ("'a4 '",)),
    "expandtabs": ["3", "tabsize=0"],
    "format_map": ["{}"],
    "fromkeys": ["'ab'", "[1], 0"],
    "get": ["'b'", "'c', 0"],
    "join": ["'xy'", "['<', '>']"],
    "maketrans": ["'ab', 'cd', 'e'", "{'a': 'b', 1: none}"],
    "replace": ["'a', '<'", "'', '-', 3"],
    "splitlines": ["true"],
    "translate": ["{97: 'é!', 32: none, 52: 65}"],
    "zfill": ["9"],
}

# jinja2 misses their arguments only once it has an item.
NEEDS_ARGUMENTS = {"map", "rejectattr", "selectattr"}

# Python prints these with their addresses, so their items are compared.
LAZY = {"batch", "encode", "items", "reject", "reverse", "select", "slice", "unique", *NEEDS_ARGUMENTS}


def in_jinja2(template, **variables):
    try:
        text = render_jinja_template([HELLO], chat_template=template, **variables)[0][0]
    except Exception:
        return None
    return None if " at 0x" in text else text


def compare(folder, cases):
    """Takes pairs of an expression and a value for `v`. Returns the expressions that jinja2 rendered."""
    requests, wanted, folders = [], [], {}
    for expression, value in cases:
        template = "{{ " + expression + " }}"
        if (text := in_jinja2(template, v=value)) is None:
            continue
        if template not in folders:
            (folder / str(len(folders))).mkdir()
            folders[template] = model_with(folder / str(len(folders)), template)
        requests.append(
            {"model": folders[template], "messages": HELLO, "extras": {"v": value}, "prompt": False}
        )
        wanted.append((expression, value, {"text": text}))
    answers = ask_all(requests)
    wrong = [(*case, answer) for case, answer in zip(wanted, answers, strict=True) if case[2] != answer]
    assert not wrong, "\n".join(map(repr, wrong[:40]))
    return {expression for expression, _, _ in wanted}


def check_uses(folder, uses, values=VALUES):
    """Takes expressions by the name that they use. jinja2 must render some use of each name."""
    rendered = compare(folder, itertools.product(itertools.chain(*uses.values()), values))
    assert [name for name, expressions in uses.items() if rendered.isdisjoint(expressions)] == []


def uses_of(names, arguments, pattern):
    return {
        name: [
            "[" + pattern.format(name, each) + (" | list]" if name in LAZY else "]")
            for each in [*arguments.get(name, []), *([] if name in NEEDS_ARGUMENTS else [""])]
        ]
        for name in names
    }


# A list shows whether a result is markup, which decides whether what is added to it is escaped.
@pytest.mark.parametrize(("subject", "values"), [("v", VALUES), ("v | safe", TEXTS[-5:]), ("missing", [0])])
def test_every_filter(tmp_path, subject, values):
    uses = uses_of(jinja2.filters.FILTERS.keys() - {"random"}, FILTER_ARGUMENTS, subject + " | {}({})")
    if subject == "v":
        check_uses(tmp_path, uses)
    else:
        assert compare(tmp_path, itertools.product(itertools.chain(*uses.values()), values))


def test_every_test(tmp_path):
    uses = {
        name: [f"[v] | select({name!r}, {each}) | list" for each in ["", *TEST_ARGUMENTS]]
        for name in jinja2.tests.TESTS
    }
    check_uses(tmp_path, uses, [*VALUES, "min", "odd"])


def test_every_method_that_the_sandbox_allows(tmp_path):
    names = {
        name
        for kind in (str, list, dict)
        for name in dir(kind)
        if not name.startswith("_") and not jinja2.sandbox.modifies_known_mutable(kind(), name)
    }
    check_uses(tmp_path, uses_of(names, METHOD_ARGUMENTS, "v.{}({})"))


def test_methods_keep_markup(tmp_path):
    names = [name for name in dir(str) if not name.startswith("_")]
    uses = uses_of(names, METHOD_ARGUMENTS, "(v | safe).{}({})")
    assert compare(tmp_path, itertools.product(itertools.chain(*uses.values()), TEXTS[-5:]))


def test_formats(tmp_path):
    chance = random.Random(0)

    def pick(*groups):
        return "".join(chance.choice(group.split("|")) for group in groups)

    types = "|s|d|x|X|o|e|E|f|F|g|G"
    percents = ["%" + pick("||-|0|+| |+0|-0", "||3|12", "||.0|.3", types + "|r|a|i|c") for _ in range(150)]
    braces = [
        "{:"
        + pick("||<|>|^|é^|0=", "||+| ", "|||z", "||0", "||3|12", "|||,|_", "||.0|.3", types + "|||b|%|n")
        + "}"
        for _ in range(400)
    ]
    values = [0, 65, -1234567, 0.0, -0.04, 120.0, 1234.5678, 1e21, 1e-7, True, "é", "text", None, [1]]
    cases = [
        (expression, [each, value])
        for expression, formats in (("v[0] % (v[1],)", percents), ("v[0].format(v[1])", braces))
        for each in formats
        for value in values
    ]
    assert len(compare(tmp_path, cases)) == 2


def test_word_wrap(tmp_path):
    chance = random.Random(0)
    pieces = ["a", "bc", "défg", "1", "-", "-", "--", " ", " ", "  ", ".", "\t", "\n", "\xa0"]
    cases = [
        ("v[0] | wordwrap(v[1], v[2], '|', v[3])", ["".join(chance.choices(pieces, k=25)), width, *flags])
        for width in (1, 2, 5, 11)
        for flags in itertools.product([False, True], repeat=2)
        for _ in range(40)
    ]
    assert compare(tmp_path, cases)
