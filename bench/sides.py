"""What a workload is given: the options, the model, Shoal's programs and the peers' environment."""

import ctypes.util
import functools
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import machine, processes
from bench.processes import BenchError, Command

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("SHOAL_BUILD", ROOT / "build")).absolute()
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 2


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def shoal_program(name: str) -> Path:
    path = BUILD / "bin" / name
    if not path.exists():
        raise BenchError(f"{path} is missing; ./run bench builds it")
    return path


@functools.cache
def peer_python() -> Path:
    """The peers' interpreter. Its environment is made on first use."""
    venv = Path(os.environ.get("SHOAL_BENCH_VENV", BUILD / "bench-venv")).absolute()
    python = venv / "bin" / "python"
    wanted, installed = ROOT / "bench" / "requirements.txt", venv / "installed-requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        progress(f"Installing the peers into {venv}")
        processes.run(Command([sys.executable, "-m", "venv", venv]))
        processes.run(Command([python, "-m", "pip", "install", "-r", wanted]))
        installed.write_text(wanted.read_text())
    return python


@functools.cache
def peer_settings() -> dict[str, str]:
    """The variables under which the peers run best on a CPU, and talk on loopback only."""
    programs = peer_python().parent
    settings = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed compiles with ninja at first use.
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'python'}",
        "TORCH_EXTENSIONS_DIR": str(programs.parent / "extensions"),
        "TORCHINDUCTOR_CACHE_DIR": str(programs.parent / "inductor"),
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(os.getpid()),  # Nothing listens there: it only names DeepSpeed's shared memory.
    }
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        settings["LD_PRELOAD"] = tcmalloc
    else:
        progress("warning: the peers are slower without tcmalloc; install libtcmalloc-minimal4")
    return settings


def run_peer(
    program: str,
    *arguments: object,
    ranks: int = 1,
    settings: dict[str, str] | None = None,
    python: Path | None = None,
) -> tuple[dict[str, Any], int]:
    """Runs `bench.peers.PROGRAM SCRATCH ARGUMENTS...` on each rank; returns its result and peak memory."""

    def command(rank: int, scratch: str) -> Command:
        cores = machine.cores_of_rank(rank, ranks)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_SIZE": ranks}
        place["OMP_NUM_THREADS"] = len(cores)
        return Command(
            [python or peer_python(), "-m", f"bench.peers.{program}", scratch, *arguments],
            peer_settings() | (settings or {}) | {name: str(value) for name, value in place.items()},
            frozenset[int]().union(*cores),
        )

    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        try:
            finished = processes.run(*(command(rank, scratch) for rank in range(ranks)))
        finally:  # DeepSpeed never removes its shared memory.
            for segment in Path("/dev/shm").glob(f"deepspeed_*_127.0.0.1_{os.getpid()}_*"):
                segment.unlink()
        return json.loads(Path(scratch, "result.json").read_text()), finished.peak_memory_bytes


@functools.cache
def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    return Path(run_peer("download", name)[0]["folder"])


@dataclass(frozen=True)
class Setup:
    named_model: str | None
    timed_steps: int
    only: tuple[str, ...]
    round: int = 0
    ranks: int = RANKS  # For training.

    @property
    def model(self) -> str:
        return self.named_model or DEFAULT_MODEL

    @property
    def steps(self) -> int:
        """The first step warms up, and its time is dropped."""
        return self.timed_steps + 1

    @property
    def model_folder(self) -> Path:
        return model_folder(self.model)

    def names(self, side: str) -> bool:
        return any(text.lower() in side.lower() for text in self.only)

    def begin(self, side: str) -> bool:
        """Announces `side` if it is to run, and says whether it is."""
        selected = not self.only or self.names(side)
        if selected:
            progress(f"Running {side}")
        return selected
