"""Which torch ./run installs, with a pip that only takes notes; and the parts of ./run check-accelerator."""

import shutil
import subprocess

import pytest
from conftest import ROOT

from bench.check import parity
from bench.check.__main__ import Accelerator, chosen_accelerator
from bench.processes import BenchError, Command

PYTHON = """#!/bin/bash
if [[ $1 == -c ]]; then dirname "$0"; elif [[ $3 != --version ]]; then echo "${*:3}" >>"$HOME/pip.log"; fi
"""
INDEX = "file:///wheels"


@pytest.fixture
def install(tmp_path):
    """Runs the step as if `gpu` were visible, and gives pip's commands."""
    for name in ("requirements.txt", "requirements-gpu.txt"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(PYTHON)
    python.chmod(0o755)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")

    def run(gpu, exit_code=0, **env):
        (tmp_path / "pip.log").write_text("")
        script = f"root=$HOME; source ~/scripts/setup.sh; visible_gpu() {{ echo {gpu}; }}; install_torch"
        env |= {"HOME": tmp_path, "PATH": "/usr/bin:/bin"}
        done = subprocess.run(["bash", "-euc", script], env=env, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stderr
        return done.stderr if exit_code else (tmp_path / "pip.log").read_text().replace(f"{tmp_path}/", "")

    return run


def test_a_gpu_brings_its_torch_which_then_stays(install):
    assert install("") == "install -r requirements.txt\n"
    assert install("cuda") == "install -r requirements-gpu.txt\n"
    assert install("") == install("cuda") == ""


def test_an_intel_gpu_needs_an_index_once(install):
    assert "SHOAL_TORCH_INDEX" in install("xpu", exit_code=2)
    assert install("xpu", SHOAL_TORCH_INDEX=INDEX).splitlines() == [
        "uninstall --yes torch",
        f"install -r requirements-gpu.txt --index-url {INDEX}",
    ]
    assert install("xpu", SHOAL_TORCH_INDEX=INDEX) == install("xpu") == ""


def test_the_check_counts_the_gpus_of_the_report():
    report = "accelerator: cuda, because so\ncuda: A100, A100; 80 GiB on the first; fp32, bf16"
    assert chosen_accelerator(report) == Accelerator("cuda", gpus=2, gib=80)
    assert chosen_accelerator("accelerator: cpu, because so\ncuda: not usable") == Accelerator("cpu")
    with pytest.raises(BenchError, match="no driver"):
        chosen_accelerator("accelerator: cuda, because so\ncuda: not usable (one is visible): no driver")


def test_the_check_outlasts_suites_that_fail_or_hang(monkeypatch):
    monkeypatch.setattr(parity, "SUITE_SECONDS", 1)
    suites = {"hangs": ["sleep", 600], "fails": ["false"], "passes": ["echo", "1 passed"]}
    failed = parity.run_side_by_side({name: Command(words) for name, words in suites.items()}, most=2)
    assert sorted(failed) == ["fails", "hangs"]


def test_the_check_names_only_tests_that_exist():
    for file, expression in [*parity.SUITES.values(), *parity.SMALL_SUITES.values()]:
        source = (ROOT / "tests" / "python" / file).read_text()
        for alternative in expression.split(" or "):
            assert alternative.strip("()").split()[0] in source, alternative
