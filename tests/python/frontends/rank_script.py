"""usage: rank_script.py [--local_rank=N] SCENE...    A user's script, for `shoal launch` to start."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])


def say(*words):
    os.write(1, (" ".join(map(str, (RANK, *words))) + "\n").encode())


def describe():
    policy = Path("/proc/self/numa_maps")
    facts = {
        "arguments": sys.argv[1:],
        "variables": dict(os.environ),
        "cpus": sorted(os.sched_getaffinity(0)),
        "memory": policy.read_text().split()[1] if policy.exists() else None,
        "host": socket.gethostname(),
        "folder": os.getcwd(),
    }
    Path(f"rank{RANK}.json").write_text(json.dumps(facts))
    say("described")


def add_up():
    import torch
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    total = torch.tensor(RANK + 1)
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    say("total", int(total))


def wait():
    """Leaves an orphan that is as hard to end as a daemon can be, and saves on SIGTERM."""
    subprocess.run(["sh", "-c", "trap '' TERM HUP; sleep 600 &"], start_new_session=True, check=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    say("ready", os.getpid())
    signal.sigwait([signal.SIGTERM])
    time.sleep(0.2)
    say("saved")


def fail():
    if RANK == 1:
        sys.exit(7)
    time.sleep(600)


for scene in (describe, add_up, wait, fail):
    if scene.__name__ in sys.argv:
        scene()
