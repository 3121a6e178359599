"""Runs a side's processes to their end, and measures their memory from outside, alike for every side."""

import contextlib
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# The kernel keeps no peak that leaves out mapped files, so it is sampled: rarely enough to cost no speed.
SAMPLE_SECONDS = 0.02


class BenchError(Exception):
    """A failure whose message is all that the user needs."""


@contextlib.contextmanager
def as_program() -> Iterator[None]:
    """Ends the program with one message when it fails or is stopped."""
    # As an exception, so that the sides' processes and scratch folders are cleaned up on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except BenchError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


@dataclass(frozen=True)
class Command:
    words: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)  # On top of ours.
    cpus: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))


@dataclass(frozen=True)
class Finished:
    stdout: str  # Of the first command.
    stderr: str
    peak_memory_bytes: int  # Of the largest process.


def largest_memory(pid: int, parents_program: Path | None = None) -> int:
    """The most anonymous plus shared resident memory in `pid` or a descendant that runs the same program.

    That takes in the ranks which a program starts by itself, and leaves out compilers.
    """
    process = Path(f"/proc/{pid}")
    try:
        program = (process / "exe").readlink()
        sizes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+) kB", (process / "status").read_text(), re.MULTILINE)
        children = (process / "task" / str(pid) / "children").read_text().split()
    except OSError:  # It has just ended.
        return 0
    if parents_program not in (None, program):
        return 0
    return max([1024 * sum(map(int, sizes)), *(largest_memory(int(child), program) for child in children)])


class Process:
    """A started command, with its output in files so that it never waits for us."""

    def __init__(self, command: Command, logs: Path) -> None:
        self.words = [str(word) for word in command.words]
        self.stdout, self.stderr = logs / "stdout", logs / "stderr"
        with self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            self.handle = subprocess.Popen(
                self.words,
                env={**os.environ, **command.env},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=functools.partial(os.sched_setaffinity, 0, command.cpus),
            )

    def is_running(self) -> bool:
        """Raises if it has failed."""
        code = self.handle.poll()
        if code:
            last_lines = "\n".join(self.stderr.read_text(errors="replace").splitlines()[-30:])
            raise BenchError(f"{shlex.join(self.words)} ended with code {code}:\n{last_lines}")
        return code is None


@contextlib.contextmanager
def started(command: Command) -> Iterator[Process]:
    """On leaving, ends the process and all that it started."""
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as logs:
        process = Process(command, Path(logs))
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.handle.pid, signal.SIGKILL)
            process.handle.wait()


def run(*commands: Command) -> Finished:
    """Runs the commands side by side. The first failure ends the others."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in commands]
        peak = 0
        while running := [process for process in processes if process.is_running()]:
            peak = max(peak, *(largest_memory(process.handle.pid) for process in running))
            time.sleep(SAMPLE_SECONDS)
        return Finished(
            processes[0].stdout.read_text(), processes[0].stderr.read_text(errors="replace"), peak
        )
