"""Runs `shoal generate`."""

import json
import random
import shutil
import subprocess

import torch
from conftest import SHOAL
from tiny_models import VOCABULARY

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"


def command(model, *flags):
    return [str(word) for word in (SHOAL, "generate", "--model", model, *flags)]


def run(model, *flags, stdin=b"", exit_code=0):
    """Standard output and standard error."""
    done = subprocess.run(command(model, *flags), input=stdin, capture_output=True, timeout=120)
    assert done.returncode == exit_code, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def generate(model, rows, *flags):
    output, _ = run(model, "--prompts", "/dev/stdin", "--json", *flags, stdin=lines_of(rows))
    replies = [json.loads(line) for line in output.splitlines()]
    assert len(replies) == len(rows)
    return replies


def random_ids(count, seed, vocabulary=VOCABULARY):
    return random.Random(seed).choices(range(vocabulary), k=count)


def with_defaults(model, folder, **settings):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def greedy_tokens(oracle, ids, **settings):
    return oracle.generate(torch.tensor([ids]), do_sample=False, **settings)[0, len(ids) :].tolist()
