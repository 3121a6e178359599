"""Reaches the chat templates through their driver."""

import json
import subprocess

from conftest import driver

HELLO = [{"role": "user", "content": "Hi"}]


def run(*requests):
    lines = "".join(json.dumps(request, default=str) + "\n" for request in requests)
    return subprocess.run(
        [driver("chat_template_driver")], input=lines.encode(), capture_output=True, check=True, timeout=120
    )


def ask_all(requests):
    return [json.loads(line) for line in run(*requests).stdout.splitlines()]


def ask(**request):
    return ask_all([request])[0]


def model_with(folder, template, **config):
    """Makes `folder` a model with that template."""
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
