"""Jinja's expressions and statements, against jinja2 as transformers configures it."""

import itertools
import random

import pytest
from chat_driver import HELLO, ask, ask_all, model_with
from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "word": "  Héllo, Wörld 😀\u3000\n",
    "numbers": [3, 1, 2],
    "long": 10**20 + 1,
    "tree": [{"n": 1, "sub": [{"n": 2, "sub": [{"n": 0}]}, {"n": 3}]}, {"n": 4}],
    "people": [{"name": "bo", "age": 7, "pet": {"kind": "cat"}}, {"name": "Al", "age": 7}, {"name": "BO"}],
    "schema": {
        "type": "array",
        "items": {"a": None, "b": [1.5, True, {}], "<é>": []},
        "z": 'it\'s "x"\x01\n',
    },
}

EXPRESSIONS = r"""
1, 1_000, 1.5, 1e3, 1e16, 1.5e-5, 0.0001, 0.1 + 0.2, true, False, none, (), (1,), [1, 'a',], {'a': {1: 2}}
'a' "b" '\n\t\\\'\x41\u00e9\U0001F600\101\q'
["it's", 'say "x"', '\'"', '\n\x00\x7f\xa0é\u200b😀', missing]
1 + 2 * 3 - 4, 7 / 2, -7 // 2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, true + 1, - - 1, +2
'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], 1 ~ 2 * 3 ~ none ~ missing, 'a' + ' b ' | trim + 'c'
1 == 1.0, true == 1, [1, {'a': 2}] == [1, {'a': 2}], {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, [1] == (1,)
missing == none, missing == other, 1 < 2, 'b' <= 'a', [1, 2] > [1], 2 >= 2, 1 != '1'
'ö' in word, 4 not in numbers, 'type' in schema, 'a' in missing, not 1 in numbers, '' in ''
1 < 2 <= 2, 1 < 3 < 2, 2 < 1 < missing.a, 1 in numbers == numbers
0 or '' or 'c', 1 and [] and 2, not missing, 1 if 0 else 2 if 0 else 3, (1 if 0) is defined
numbers[-1], numbers[3], numbers.0, word[3], word[-3], people[0].pet.kind, people[1]['pet'], none.x
numbers[::-1], numbers[1:], numbers[:-1], numbers[-9:9:2], numbers[2:0:-1], word[3:-2], word[::-2], ''[::-1]
schema.items is mapping, schema['items'] is mapping, people[0]['items'] is defined, schema.pop is defined
word.strip(), word.lstrip(), word.rstrip(), word.strip(' Hé\n'), 'xxaxx'.lstrip('x'), 'éaè'.rstrip('è')
word.split(), word.split(','), 'a,b,,c'.split(',', 2), ' a b  c '.split(none, 1), ''.split(), ''.split('x')
word.startswith('  H'), word.endswith(('x', '\n')), word.upper(), word.lower(), 'éCOLE'.capitalize()
'aaa'.replace('a', 'bb', 2), 'aé'.replace('', '-'), ''.replace('', '-'), '-'.join(['a', 'b']), 'ß' | upper
schema.get('type'), schema.get('no'), schema.get('no', 1), schema.keys() | list, people[1].values() | list
people[1].items() | list, people[1] | items | list, missing | items | list, schema.items() | length
word | length, numbers | count, missing | length, word | list, 1 | string + 'a', none | trim
'xax' | trim('x')
missing | default('a'), none | default('a'), '' | d('a', true), missing | default
0 | default(1, boolean=true)
numbers | join(', '), people | join(attribute='name'), numbers | first, word | last
[] | first, 121 | replace(1, 3)
numbers | reverse | list, 'aé' | reverse, numbers | sort, numbers | sort(reverse=true)
['b', 'B', 'a'] | unique | list
people | sort(attribute='name'), people | sort(attribute='name', case_sensitive=true)
{'b': 1, 'A': 2} | dictsort
{'b': 1, 'a': 2} | dictsort(by='value'), 'aB' | capitalize, 'aB' | lower, '<' + '<' | safe, '<' ~ '<' | safe
' 12 ' | int, '1.9' | int, 'x' | int(5), -2.5 | int, none | int, '1.5' | float, 2 | float, 'x' | float
people | map(attribute='name') | map('upper') | list, people | map(attribute='age', default=0) | list
people[:1] | map(attribute='pet.kind') | list, ['ab'] | map('replace', 'a', 'c') | list
none | map('trim') | list
numbers | select('odd') | list, numbers | reject('equalto', 1) | list, [0, 1, ''] | select | list
people | selectattr('age') | list, people | rejectattr('name', 'in', ['bo']) | list, 1 if [] | select else 0
schema | tojson, word | tojson(), word | tojson(ensure_ascii=true), {1: (2,), none: 1e22} | tojson
schema | tojson(indent=2), schema | tojson(indent=0), schema | tojson(sort_keys=true, separators=(',', ':'))
4 is even, 9 is divisibleby 3, 1 is eq(1), 1 is not ne 1, 1 is lt 2, 1 is le 1
1 is gt 2, 1 is ge 2, 1 is in numbers
0 is sameas false, false is sameas false, none is sameas none, not 1 is string, 1 + 1 is odd
range(3) | list, range(1, 7, 2) | list, range(2, -1, -1) | list, dict(a=1), dict({'a': 1}, a=2, b=3)
namespace(a=1).a, namespace({'b': 2})['b'], namespace().c, strftime_now('%Y %%'), strftime_now('')
bos_token, tools, documents, add_generation_prompt, messages
[messages | length, 3] | min, (extra | from_json) if extra is defined else 1, 2 if 1 else 1 is shiny 3
2 ** 10, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, 2 * 3 ** 2, 4 ** 0.5, (-1) ** 99999, 0 ** 0, -0.0, -true
0x1f, 0B1_0, 0o17, 1_0.0_1, 1e999 > 1, '\N{GREEK SMALL LETTER ALPHA}', größe is defined, {(1, 2): 3}[1, 2]
long, -long, [long] | tojson, long | string, long | int, (-long) | abs, long | float, long is integer
long == 100000000000000000001, long > 100000000000000000000 > 1 > -long, long < 1e30, long in [1, long]
'%d' % long, '{:,}'.format(long), '100000000000000000001' | int, 1e22 | int, [long, -long, 2] | sort
'%s and %r%%' % ('a', 'b'), '%(a)s %(b)03d' % {'a': 1, 'b': 2}, '%s' % [1], '%*.*f' % (-7, 1, 2), '%#x' % 255
'{} {!r}'.format(1, 'a'), '{1}{0[0]}{{}}'.format(numbers, 2), '{p.pet[kind]:>{w}}'.format(p=people[0], w=5)
'{:#06b}'.format(2), '{:010,}'.format(1234), '{:c}'.format(233), '{a}'.format_map({'a': 1})
('<%s>' | safe) % '&', ('<{}>' | safe).format('&'), ('<' | safe) * 2 + '<', ('<a' | safe)[:1] + '<'
range(*numbers[1:]) | list, dict(b=1, **people[1]), numbers | join(*'-'), dict([(1, 2), 'ab'])
range(9)[2:][1]
dict.fromkeys('ab', 0), namespace([('a', 1)]).a, range(3) == [0, 1, 2], range(3).index(2), 2.0.is_integer()
people[1].keys(), people[1].values(), people[1].items(), {1: 0, 2: 0}.keys() == {2: 0, 1: 0}.keys()
{'pop': 1}.pop, {'pop': 1}['pop'], {'copy': 1}.copy is callable, word['upper'](), word | attr('lower')()
people | groupby('age', 0) | map(attribute='grouper') | list, (people | groupby('name'))[1].list
'é😀'.encode() | length, 'é😀'.encode()[:3].decode('utf-8', 'ignore'), [7] | random, [] | random
numbers is sameas numbers, numbers is sameas [3, 1, 2], range is callable, strftime_now('%z%Z%%z')
""".strip().splitlines()

STATEMENTS = [
    "{% if 0 %}a{% elif missing %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}e{% else %}f{% endif %}",
    "{% for x in 'aé😀' %}{{ x, loop.index, loop.index0, loop.first, loop.last, loop.length }}{% endfor %}",
    "{% for x in numbers %}{{ loop.revindex, loop.revindex0, loop.previtem, loop.nextitem }}{% endfor %}",
    "{% for k, v in schema.items() if k != 'z' %}{{ k }}={{ v }}{{ ',' if not loop.last }}{% endfor %}",
    "{% for (a, b) in ['xy'] %}{{ b }}{% endfor %}{% for k in schema %}{{ k }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in 1, 2 %}a{% else %}b{% endfor %}",
    "{% for x in numbers %}{% continue %}{% else %}b{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x > 2 %}{% break %}{% endif %}{{ x }}"
    "{% endfor %}",
    "{% for a in 'ab' %}{% for b in 'xyz' if loop.first %}{{ loop.last }}{% endfor %}{{ loop.index }}"
    "{% endfor %}",
    "{% set n = namespace(go=true) %}{% for x in numbers if n.go %}{{ x }}{% set n.go = false %}{% endfor %}",
    "{% set a = 0 %}{% for x in numbers %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{{ a }}{{ b }}{% set word = word | trim %}{{ word }}",
    "{% set n = namespace(a=0) %}{% for x in numbers %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}",
    "{% set a %}<{{ 1 }}{% set b = 2 %}>{% endset %}{{ a | length }}{{ b }}",
    "{% set once = numbers | select %}{{ once | list }}{{ once | list }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) | length }}",
    "{% macro m(a) %}{{ a }}{{ x }}{{ g }}{% endmacro %}{% set g = 1 %}"
    "{% for x in 'a' %}{{ m() }}{% endfor %}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(60) }}",
    "a{% generation %}{% set b = 1 %}{{ b }}{% endgeneration %}{{ b }}",
    "{{ 'two\r\nlines' }}\rthree\r\n\n",
    "{{ {'a': {'b': '}}'}}}} { } }} {# {{ #}",
    "{% if extra is defined %}{{ extra | from_json }}{{ extra is shiny }}{% include 'a' %}{% endif %}!",
    "{% for a, (b, c) in [(1, 'xy')]: %}{{ c }}{% endfor %}{% set (a,), b = [1], 2 %}{% print a, b %}",
    "{% set n = namespace() %}{% set n.a, n.b = 1, 2 %}{% set n.c | upper %}c{% endset %}{{ n.b, n.c }}",
    "{% for x in 'aab' %}{{ loop.cycle(1, 2), loop.changed(x), loop.depth, loop.other, loop | length }}"
    "{% endfor %}",
    "{% for x in tree if x.n recursive %}{% set y = x.n %}<{{ y, loop.depth0 }}{{ loop(x.sub) }}{{ y }}>"
    "{% else %}-{% endfor %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{% set c = 3 %}{{ a, b }}{% endwith %}{{ a, c }}",
    "{% filter upper | replace('A', x) %}a{% set x = 1 %}b{% endfilter %}{{ x }}",
    "{% for x in 'abc' %}{% with %}{% filter upper %}{{ x }}{% if x == 'b' %}{% break %}{% endif %}"
    "{% endfilter %}{% endwith %}{% endfor %}",
    "{% for x in 'ab' %}{% macro m() %}{{ x, y }}{% endmacro %}{% set y = 1 %}{% for x in 'c' %}{{ m() }}"
    "{% endfor %}{% endfor %}",
    "{% macro m(a) %}{% macro n(b) %}{{ a, b }}{% endmacro %}{{ n(2) }}{% endmacro %}{{ m(1) }}{{ n }}",
    "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, b=3) }}{{ m(**{'a': 1}) }}"
    "{{ m.name, m.arguments, m.catch_kwargs, m.catch_varargs, m.caller }}",
    "{% macro m(x) %}[{{ caller(x + 1) if caller }}]{% endmacro %}{% for x in numbers %}"
    "{% call(a, b=0) m(5) %}{{ a, b, x }}{% endcall %}{% endfor %}{{ m(1) }}",
    "{% set c = cycler(1, 2) %}{{ c.next(), c.current, c.next(), c.next(), c.reset(), c.current }}",
    "{% set j = joiner('|') %}{% for x in numbers %}{{ j() }}{{ x }}{% endfor %}",
    "{% set get = schema.get %}{% set g = numbers | select %}{{ get('type'), g | first, g | list }}",
    "a\n  {% raw %}\n{{ ? {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw +%}\nd",
    "{% set a = 1 %}{% for x in 'a' %}{% block p %}{{ a, x }}{% endblock p %}{% block q scoped %}{{ x }}"
    "{% endblock %}{% endfor %}",
    "{% macro m(a) %}<{{ a }}{% endmacro %}{% set s = '<' %}{% autoescape true %}<{{ s }}{{ m(s) }}"
    "{{ s ~ s | safe }}{{ [s, s | safe] | join }}{% set b %}<{% endset %}{{ b }}{% endautoescape %}{{ s }}",
]

# The template, and what the error must say. Each fault is on the template's second line.
REFUSED = [
    ("{% include 'a' %}", "'include' needs another file"),
    ("{% do a %}", "neither Jinja nor transformers has the statement 'do'"),
    ("{% for a in [] %}{{ a | from_json }}{% endfor %}", "has the filter 'from_json'"),
    ("{% if 1 %}{{ a | from_json }}{% endif %}", "has the filter 'from_json'"),
    ("{{ 1 if a is shiny }}", "has the test 'shiny'"),
    ("{{ 'a'.shout() }}", "cannot call the undefined value 'shout'"),
    ("{{ numbers.append(1) }}", "cannot change a list or a mapping"),
    ("{{ lipsum() }}", "'lipsum' is not supported"),
    ("{{ '1' | int(radix=2) }}", "'int' has no argument 'radix'"),
    ("{{ '%s %s' % 1 }}", "the format has more fields than arguments"),
    ("{{ '{a}'.format() }}", "the format needs the argument 'a'"),
    ("{% raw %}\n{{", "has no 'endraw'"),
    ("{% for a in 'a' %}{{ loop(a) }}{% endfor %}", "marked 'recursive'"),
    (
        "{% set n = namespace() %}{% with %}{% macro m() %}{% endmacro %}{% set n.m = m %}{% endwith %}"
        "{% with %}{{ n.m() }}{% endwith %}",
        "after the block that defined it",
    ),
    ("{{ long + 1 }}", "more than 64 bits"),
    ("{{ 10 ** 999999999999 }}", "more than 64 bits"),
    ("{{ 9223372036854775807 + 1 }}", "more than 64 bits"),
    ("{% if 1 %}\n\n", "has no 'endif'"),
    ("{% endfor %}", "unexpected 'endfor'"),
    ("{% break %}", "not directly inside a loop"),
    ("{{ 'a }}\n\n", "a string is never closed"),
    ("{{ a\n\n", "'{{' is never closed"),
    ("{{ '\\u2😀abc' }}", "the escape '2😀ab' is not a character"),
    ("{{ people | map(attribute='a', fallback=1) }}", "or else 'attribute' and 'default'"),
    ("{{ dict({}, 1) }}", "at most one argument"),
    ("{# a", "'{#' is never closed"),
    ("{{ a b }}", "expected the end of the tag but found 'b'"),
    ("{{ 'a' + people[0].email }}", "cannot add a string and the undefined value 'email'"),
    ("{{ missing.a }}", "cannot look inside the undefined value 'missing'"),
    ("{% for a in none %}{% endfor %}", "cannot loop over none"),
    ("{% set a, b = numbers %}", "cannot unpack 3 values into 2 names"),
    ("{% set schema.a = 1 %}", "only of a namespace"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "the macro 'm' is given an argument"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
]


def repeated(start, step, times):
    return (
        f"{{% set n = namespace(a={start}) %}}"
        f"{{% for _ in range({times}) %}}{{% set n.a = {step} %}}{{% endfor %}}"
    )


RUNAWAY = {
    "loops": ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    "range": ("{{ range(1000000) }}", "more than 100000 items"),
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
    "doubled string": (repeated("'a'", "n.a + n.a", 99), "MiB of text"),
    "output": ("{% for a in range(99) %}{{ 'abcdefghij' * 100000 }}{% endfor %}", "MiB of text"),
    "repeated list": ("{{ [1] * 9999999999 }}", "steps"),
    "deep value": (repeated("1", "[n.a]", 9999), "levels deep"),
    "compared tree": (repeated("1", "[n.a, n.a]", 99) + "{{ n.a == n.a }}", "steps"),
    "printed tree": (repeated("'a' * 999", "[n.a, n.a]", 99) + "{{ n.a | tojson }}", "MiB of text"),
    "parentheses": ("{{ " + "(" * 99999 + " }}", "levels deep"),
    "signs": ("{{ " + "not " * 9999 + "- " * 9999 + "1 }}", "levels deep"),
    "chain": ("{{ 1" + " + 1" * 99999 + " }}", "levels deep"),
    "blocks": ("{% if 1 %}" * 9999, "levels deep"),
    "recursive loop": ("{% for a in 'a' recursive %}{{ loop(a) }}{% endfor %}", "levels deep"),
    "mapped maps": ("{{ 'a' | map(*['map'] * 5000) }}", "levels deep"),
    "bound methods": (repeated("1", "[n.a].count", 9999), "levels deep"),
    "padding": ("{{ 'a'.center(10 ** 18) }}", "steps"),
    "tabs": ("{{ '\t'.expandtabs(10 ** 12) }}", "steps"),
    "width": ("{{ '{:999999999999}'.format('a') }}", "steps"),
    "precision": ("{{ '%.999999999999f' % 1 }}", "steps"),
    "fields": ("{{ ('{0}' * 9999).format('a' * 99999) }}", "MiB of text"),
    "indentation": ("{{ ('a\n' * 9999) | indent(99999) }}", "MiB of text"),
    "wrapping": ("{{ ('a ' * 9999) | wordwrap(1, wrapstring='-' * 99999) }}", "MiB of text"),
    "translation": ("{{ ('a' * 9999).translate({97: 'b' * 99999}) }}", "MiB of text"),
    "links": ("{{ ('ab.org ' * 9999) | urlize(target='b' * 99999) }}", "MiB of text"),
    "batch": ("{{ [1] | batch(10 ** 12, 0) }}", "steps"),
    "slices": ("{{ [1] | slice(10 ** 12) }}", "steps"),
    "sum": ("{{ ([[1] * 999] * 9999) | sum(start=[]) }}", "steps"),
    "pretty tree": (repeated("1", "[n.a, n.a]", 99) + "{{ n.a | pprint }}", "steps"),
    "source": ("a" * 2_000_000, "too large"),
}


def expected(template):
    texts, _ = render_jinja_template([HELLO], chat_template=template, bos_token="<s>", **VARIABLES)
    return texts[0]


def request(folder, template):
    return {"model": model_with(folder, template), "messages": HELLO, "extras": VARIABLES, "prompt": False}


def render_all(folder, templates):
    folders = [folder / str(index) for index in range(len(templates))]
    for each in folders:
        each.mkdir()
    return ask_all(map(request, folders, templates))


def test_renders_as_jinja2_does(tmp_path):
    templates = ["{{ " + each + " }}" for each in EXPRESSIONS] + STATEMENTS
    answers = dict(zip(templates, render_all(tmp_path, templates), strict=True))
    assert answers == {template: {"text": expected(template)} for template in templates}


def test_every_type_test_on_every_kind_of_value(tmp_path):
    values = "[missing, none, true, false, 0, 1.0, '', [], (), {}, schema.items(), [] | select, namespace()]"
    values += " + [range(1), long, range, word.upper, word | safe, cycler(1), joiner()]"
    tests = "defined undefined none boolean true false integer float number string mapping iterable sequence"
    tests += " callable escaped"
    checks = ", ".join(f"v is {test}" for test in tests.split())
    template = f"{{% for v in {values} %}}{{{{ {checks}, not v }}}}\n{{% endfor %}}"
    assert ask(**request(tmp_path, template)) == {"text": expected(template)}


def test_every_slice(tmp_path):
    bounds = ["", "-9", "-3", "-1", "0", "2", "4", "9"]
    slices = [":".join(parts) for parts in itertools.product(bounds, bounds, ["", "2", "9", "-1", "-3"])]
    template = (
        "{% for s in 'aé😀d', numbers %}" + "".join(f"{{{{ s[{s}] }}}}|" for s in slices) + "{% endfor %}"
    )
    assert ask(**request(tmp_path, template)) == {"text": expected(template)}


def test_whitespace_control(tmp_path):
    chance = random.Random(0)

    def tag():
        left, right = chance.choices(["", "", "-", "+"], k=2)
        output = f"{{{{{left} 1 {right.strip('+')}}}}}"
        raw = f"{{%{left} raw {right.strip('+')}%}}{gap()}{{%{right} endraw {left}%}}"
        return chance.choice([f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}", output, raw])

    def gap():
        return "".join(chance.choices([" ", "\t", "\n", "\n", "\r\n", "x", "\xa0"], k=chance.randrange(4)))

    templates = ["".join(gap() + tag() for _ in range(5)) + gap() for _ in range(200)]
    assert render_all(tmp_path, templates) == [{"text": expected(template)} for template in templates]


@pytest.mark.parametrize(("template", "message"), REFUSED)
def test_an_error_names_the_construct_and_its_line(tmp_path, template, message):
    error = ask(**request(tmp_path, "first\n" + template))["error"]
    assert message in error
    assert 'tokenizer_config.json" line 2: ' in error


@pytest.mark.parametrize("name", RUNAWAY)
def test_a_runaway_template_is_stopped(tmp_path, name):
    template, message = RUNAWAY[name]
    assert message in ask(**request(tmp_path, template))["error"]


def test_a_damaged_template_renders_as_in_jinja2_or_is_refused(tmp_path):
    chance = random.Random(0)
    templates = []
    for template in chance.choices(STATEMENTS, k=1000):
        at = chance.randrange(len(template))
        templates.append(template[:at] + template[at + chance.randint(1, 3) :])
    answers = render_all(tmp_path, templates)
    rendered = {t: answer["text"] for t, answer in zip(templates, answers, strict=True) if "text" in answer}
    assert len(rendered) > 20
    assert rendered == {template: expected(template) for template in rendered}
