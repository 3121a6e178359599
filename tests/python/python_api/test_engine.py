"""The Python engine. Its cases are in engine/, and every rank of a job runs them all in step."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import JOB_PYTHONPATH, SHOAL

CASES = Path(__file__).parents[1] / "engine"


def run(*command, **environment):
    environment = os.environ | {"PYTHONPATH": JOB_PYTHONPATH, "OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("ranks", "selection"),
    [
        pytest.param(1, "few_ranks", id="1"),
        pytest.param(2, "not exhaustive", id="2"),
        pytest.param(3, "few_ranks", id="3"),
        pytest.param(1, "", id="1-all", marks=pytest.mark.exhaustive),
        pytest.param(2, "", id="2-all", marks=pytest.mark.exhaustive),
        pytest.param(3, "", id="3-all", marks=pytest.mark.exhaustive),
    ],
)
def test_cases(tmp_path, ranks, selection):
    assert run(sys.executable, CASES / "ranks.py", ranks, tmp_path, "-m", selection).count(" passed") == ranks


@pytest.mark.parametrize("selection", ["few_ranks", pytest.param("", marks=pytest.mark.exhaustive)])
def test_models_with_every_linear_layer_tuned(tmp_path, selection):
    """The cases' layers are too small to be chosen otherwise."""
    command = [sys.executable, CASES / "ranks.py", 2, tmp_path, "-k", "model_cases", "-m", selection]
    assert run(*command, SHOAL_TUNED_LAYERS="1").count(" passed") == 2


def test_under_shoal_launch():
    command = [SHOAL, "launch", "--num_gpus", 2, CASES / "script.py"]
    assert run(*command, SHOAL_PYTHON=sys.executable).count("matches over shared memory") == 2


def test_under_torchrun_with_ranks_on_different_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    output = run(*torchrun, *address, CASES / "script.py", "--apart", GLOO_SOCKET_IFNAME="lo")
    assert output.count("matches over torch.distributed") == 2


def test_ranks_without_a_local_size_count_their_hosts():
    script = """import os, shoal
shoal.init_distributed()
local = os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
print(shoal.comm.get_rank(), shoal.comm.get_world_size(), *local)
shoal.comm.barrier()
shoal.comm.destroy_process_group()"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"PMI_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}

    def as_rank(rank, host):
        return run(sys.executable, "-c", script, PMI_RANK=str(rank), SHOAL_HOST_GROUP=host, **job)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(as_rank, range(3), "aba")) == ["0 3 0 2\n", "1 3 0 1\n", "2 3 1 2\n"]
