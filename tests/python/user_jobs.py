"""Runs the programs of user_scripts/ as users would, with `deepspeed` and `mii` installed."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tokenizers
import transformers
from conftest import JOB_PYTHONPATH, ROOT, SHOAL
from tiny_models import tiny_model
from tiny_tokenizers import FAMILIES as TOKENIZERS

SCRIPTS = Path(__file__).with_name("user_scripts")
# torch's own store listens on every interface, so each job gets a network with none but loopback.
OWN_NETWORK = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
OWN_NETWORK += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]

_store = tempfile.TemporaryDirectory(prefix="shoal-user-jobs-")


def succeed(*words, env=None, cwd=None, timeout=900):
    """Returns standard output."""
    command = [str(word) for word in words]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout[-3000:]}\n{done.stderr[-12000:]}"
    return done.stdout


@functools.cache
def compat_folder():
    """Where python/deepspeed-compat is installed. The tests' own environment never gets it."""
    source = shutil.copytree(ROOT / "python" / "deepspeed-compat", Path(_store.name, "source"))
    folder = Path(_store.name, "installed")
    offline = ["--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    succeed(sys.executable, "-m", "pip", "install", *offline, "--target", folder, source)
    return folder


def install_apart(requirements, folder):
    """Installs exactly what the file lists into `folder`. The tests' own environment never gets it."""
    options = ["--no-deps", "--no-compile", "--disable-pip-version-check", "--target", folder]
    succeed(sys.executable, "-m", "pip", "install", *options, "-r", ROOT / requirements)
    return folder


def run_job(scratch, *command, packages=None):
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode != 0:
        pytest.skip("network namespaces cannot be made here")
    variables = {
        "PYTHONPATH": ":".join(str(path) for path in (compat_folder(), JOB_PYTHONPATH, packages) if path),
        "SHOAL_PYTHON": sys.executable,
        "SHOAL_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(scratch / "hf"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    return succeed(*OWN_NETWORK, *command, env=os.environ | variables, cwd=scratch)


def launch(scratch, ranks, script, *arguments, packages=None):
    launcher = [SHOAL, "launch", "--num_gpus", ranks, "--no_local_rank"]
    return run_job(scratch, *launcher, SCRIPTS / script, *arguments, packages=packages)


def assert_ran(output, cases):
    assert [
        line.removeprefix("passed ") for line in output.splitlines() if line.startswith("passed ")
    ] == cases


@functools.cache
def model_with_tokenizer(family="llama_biased", **overrides):
    folder = Path(tempfile.mkdtemp(dir=_store.name), "model")
    shutil.copytree(tiny_model(family, vocab_size=1501, **overrides), folder)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZERS["llama3"]()))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>"
    )
    wrapped.save_pretrained(folder)
    return folder
