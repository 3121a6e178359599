"""The tests that hold on any device. Those that expect the CPU's own bits are left out."""

import contextlib
import os
import re
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import machine, processes
from bench.check.gather import PACKAGES_FILE
from bench.processes import BenchError, Command, Process
from bench.sides import BUILD, ROOT

# Each runs in a process of its own, beside the others: most of the time goes into starting the device.
SUITES = {
    "ZeRO stages": ("training/test_zero_parity.py", "tied_llama_matches_in_every_layout"),
    "dense training": (
        "training/test_zero_parity.py",
        "(family_matches and stage3) or plain_kernels or sliding_window",
    ),
    "16-bit training": ("training/test_zero_parity.py", "bf16_follows or evaluation_loss"),
    "training each family": ("models/test_every_family.py", "training_matches"),
    "the experts' loss": ("models/test_families.py", "auxiliary_loss"),
    "flash attention and grouped products": ("backend/test_accelerator.py", "own_fast_forms"),
    "optimizers": (
        "training/test_optimizers.py",
        "rule_matches or lion_matches or per_head or fp16_recovers",
    ),
    "LoRA": ("training/test_partial_training.py", "few_targets or new_adapter"),
    "checkpoints": ("training/test_checkpoints.py", "version_1 or resuming_changes and (adamw or bf16)"),
    "offload": ("training/test_offload.py", "every_mode and device and 3-1-bf16 or lone_rank"),
    "ZenFlow": ("training/test_zenflow.py", "its_description or whole_matrix or selecting_everything"),
    "tensor parallelism": ("models/test_every_family.py", "tensor_parallel_muon"),
    "generation": ("models/test_every_family.py", "generation_matches or plain_forms_generate"),
    "16-bit generation": ("models/test_families.py", "generation_matches_in_16_bits"),
    "quantized weights": ("inference/test_quantize.py", "a_gpu_gives"),
    "quantized families": ("models/test_every_family.py", "more_bits"),
    "the Python engine": ("python_api/test_engine.py", "1-all"),
}
SMALL_SUITES = {
    "ZeRO stages": (
        "training/test_zero_parity.py",
        "tied_llama_matches_in_every_layout and stage3 and accumulating",
    ),
    "generation": ("models/test_every_family.py", "generation_matches and qwen2_moe"),
    "flash attention and grouped products": ("backend/test_accelerator.py", "own_fast_forms and mistral"),
}
ORACLES = ["pytest", "peft", "safetensors", "tokenizers", "transformers.core_model_loading"]
SUITE_SECONDS = 240


@dataclass(frozen=True)
class Running:
    process: Process
    deadline: float
    cleanup: contextlib.ExitStack


def import_error(env: dict[str, str]) -> str | None:
    try:
        processes.run(Command([sys.executable, "-c", f"import {', '.join(ORACLES)}"], env))
    except BenchError as error:
        return str(error).splitlines()[-1]
    return None


def find_oracles(scratch: Path) -> dict[str, str] | None:
    """The variables under which the tests' packages import. Those brought along have the tested versions."""
    plain = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    for prefix in os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep):
        if (file := Path(prefix, PACKAGES_FILE)).exists():
            with zipfile.ZipFile(file) as archive:
                archive.extractall(scratch / "packages")
            env = plain | {"PYTHONPATH": str(scratch / "packages")}
            if not (error := import_error(env)):
                return env
            print(f"Using the installed packages, since those of {file} fail here: {error}")
    if error := import_error({}):
        print(f"skipped {', '.join(SUITES)} and speed: {error}; install requirements-dev.txt", flush=True)
        return None
    return plain


def report(name: str, process: Process) -> bool:
    """Prints how a suite went, in full unless it passed, and says whether it did."""
    code, output = process.handle.poll(), process.stdout.read_text(errors="replace")
    if code != 0:
        print(f"FAILED {name}{f' (stopped after {SUITE_SECONDS} s)' * (code is None)}")
        print(output[-4000:], process.stderr.read_text(errors="replace")[-1000:], flush=True)
        return False
    # GoogleTest's count, or pytest's last line.
    passed = re.search(r"\[  PASSED  \] (\d+)", output)
    print(
        f"ok {name}: {f'{passed[1]} passed' if passed else output.splitlines()[-1].strip('= ')}", flush=True
    )
    skips = Counter(re.findall(r"::(\w+).* SKIPPED \((.*)\)", output))
    for (test, reason), count in skips.items():
        print(f"   skipped {count} of {test}: {reason}", flush=True)
    return True


def run_side_by_side(commands: dict[str, Command], most: int) -> list[str]:
    """Returns the names of those that failed."""
    waiting, failed = dict(commands), []
    running: dict[str, Running] = {}
    with contextlib.ExitStack() as stack:
        while waiting or running:
            if waiting and len(running) < most:
                name = next(iter(waiting))
                cleanup = stack.enter_context(contextlib.ExitStack())
                process = cleanup.enter_context(processes.started(waiting.pop(name)))
                running[name] = Running(process, time.monotonic() + SUITE_SECONDS, cleanup)
            for name, suite in list(running.items()):
                if suite.process.handle.poll() is not None or time.monotonic() > suite.deadline:
                    failed += [] if report(name, suite.process) else [name]
                    running.pop(name).cleanup.close()
            time.sleep(0.1)
    return failed


def run(
    gpus: int | None, oracles: dict[str, str] | None, small: bool, begin: Callable[[str], bool]
) -> list[str]:
    """Returns the names of the suites that failed."""
    shared = {"OMP_NUM_THREADS": "1"} | ({"SHOAL_TEST_RANKS": str(gpus)} if gpus else {})
    # The tuned CPU operations, and then the GPU kernels on whichever device is chosen.
    operations = [BUILD / "tests" / "test_ops", "--gtest_brief=1"]
    commands = {
        "operations": Command(
            [*operations, "--gtest_filter=-*GpuKernels*"], shared | {"SHOAL_ACCELERATOR": "cpu"}
        ),
        "GPU kernels": Command([*operations, "--gtest_filter=*GpuKernels*"], shared),
        "collectives": Command([BUILD / "tests" / "test_vendors", "--gtest_brief=1"], shared),
    }
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        if oracles is not None:
            # Other projects' plug-ins would slow each start.
            env = shared | oracles | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            env["COLUMNS"] = "200"  # Or pytest cuts its reasons for skipping.
            for index, (name, (file, tests)) in enumerate((SMALL_SUITES if small else SUITES).items()):
                words = [sys.executable, "-m", "pytest", "-v", "-rfE", "--tb=short", "--show-capture=no"]
                words += ["-p", "no:cacheprovider", "-m", "not heavy"]
                words += [f"--basetemp={scratch}/{index}", "-k", tests, f"{ROOT}/tests/python/{file}"]
                commands[name] = Command(words, env)
        commands = {name: command for name, command in commands.items() if begin(name)}
        return run_side_by_side(commands, most=max(1, len(machine.cores()) * 3 // 4))
