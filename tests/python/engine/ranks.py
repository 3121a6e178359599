"""RANKS FOLDER PYTEST_ARGUMENT...: runs the cases on that many ranks, which share the folder.

The ranks are forked once the libraries are imported, since importing takes longer than the cases.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

import shoal

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
pytest.register_assert_rewrite("compare")


def use_device():
    """Has the plain runs use the engine's device too, and returns the backend for it."""
    accelerator = shoal.get_accelerator()
    if accelerator.device_name() != "cpu":
        torch.set_default_device(accelerator.current_device_name())
        torch.backends.cudnn.allow_tf32 = False
    return accelerator.communication_backend_name()


def run_rank(rank, ranks, folder, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo", SHARED_FOLDER=folder)
    store = Path(folder, "store").as_uri()
    torch.distributed.init_process_group(use_device(), init_method=store, rank=rank, world_size=ranks)
    cases = sorted(map(str, HERE.glob("*_cases.py")))
    options = ["-q", "-x", "-p", "no:cacheprovider", "-o", "markers=few_ranks\nexhaustive", "-o", "addopts="]
    code = pytest.main([*cases, *options, *arguments])
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import models  # noqa: F401

    gc.freeze()
    ranks, folder, *arguments = sys.argv[1:]
    torch.multiprocessing.start_processes(
        run_rank, (int(ranks), folder, arguments), int(ranks), start_method="fork"
    )
