"""`shoal train` as a function, whose reward may be a function of the calling script."""

import contextlib
import ctypes
import functools
import json
import math
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import _shoal_installation

from shoal import _native, _reward_relay

Reward = Callable[[dict[str, Any]], float]

_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_CREDENTIALS = struct.Struct("iII")  # A peer's process, user and group.


def train(reward: Reward | None = None, **flags: Any) -> None:
    """Runs `shoal train` to its end. A flag's value is True for a switch, and a list if it is repeated.

    `reward` is called on this thread with each sample of GRPO: the row's fields, `completion` and
    `completion_ids`. If it raises, or on Ctrl-C, the run saves its steps before the exception goes on.
    """
    command = [str(_shoal_installation.program()), "train"]
    _require_flags(command, [name for name, value in flags.items() if value is False])
    command += _words_of(flags)
    with socket.socket(socket.AF_UNIX) as listener:
        if reward is not None:
            if not callable(reward):
                raise _native.InputError(f"reward is {reward!r}, but it must be a function of a sample")
            listener.bind("")  # Linux chooses an abstract name, which leaves no file behind.
            listener.listen()
            name = listener.getsockname()[1:].decode()
            command += ["--reward", shlex.join([sys.executable, "-I", "-S", _reward_relay.__file__, name])]
        # In a session of its own it gets Ctrl-C once, whether that came from a terminal or a notebook. If
        # this script is killed, SIGTERM makes it save and stop.
        stop_with_script = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        run = subprocess.Popen(command, start_new_session=True, preexec_fn=stop_with_script)
        try:
            if reward is not None and (relay := _accept_relay(listener, run)):
                _answer_samples(relay, reward)
            run.wait()
        finally:
            _interrupt(run)
    if run.returncode != 0:
        kind = _native.InputError if run.returncode == 2 else RuntimeError
        raise kind(f"shoal train ended with status {run.returncode}; its standard error has the cause")


def _require_flags(command: list[str], names: list[str]) -> None:
    """A switch that is off is left out of the command, so the program cannot refuse it if it is unknown."""
    if not names:
        return
    known = re.findall(r"--([\w-]+)", subprocess.check_output([*command, "--help"], text=True))
    for name in names:
        if (flag := name.replace("_", "-")) not in known:
            raise _native.InputError(f"{name} is False, but shoal train has no flag --{flag}; see its --help")


def _words_of(flags: dict[str, Any]) -> Iterator[str]:
    for name, given in flags.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                yield f"--{name}" if value is True else f"--{name}={value}"


def _accept_relay(listener: socket.socket, run: subprocess.Popen[bytes]) -> socket.socket | None:
    """Returns None if the run ends first. Anyone may connect to an abstract name, so it checks the user."""
    listener.settimeout(_POLL_SECONDS)
    while run.poll() is None:
        with contextlib.suppress(TimeoutError):
            peer = listener.accept()[0]
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                peer.settimeout(None)  # The script may have set a default.
                return peer
            peer.close()
    return None


def _answer_samples(relay: socket.socket, reward: Reward) -> None:
    with relay, relay.makefile("rb") as samples:
        for line in samples:
            answer = float(reward(json.loads(line)))
            if not math.isfinite(answer):
                raise ValueError(f"reward returned {answer}, but it must return a finite number")
            with contextlib.suppress(ConnectionError):  # The run has ended, and its status says why.
                relay.sendall(f"{answer!r}\n".encode())


def _interrupt(run: subprocess.Popen[bytes]) -> None:
    """Waits while it saves. A second Ctrl-C is passed on too, and ends it at once."""
    while run.poll() is None:
        with contextlib.suppress(KeyboardInterrupt):
            run.send_signal(signal.SIGINT)
            run.wait()
