"""Ranks that reach each other through MPI, on loopback."""

import os
import shutil
import subprocess

import pytest
from conftest import BUILD, driver

pytestmark = pytest.mark.skipif(
    not shutil.which("mpirun") or not (BUILD / "lib" / "libshoal_mpi.so").exists(),
    reason="Open MPI is not installed",
)

# MPI's own shared memory is off, so that its messages take TCP, as they do between hosts.
SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMP_NUM_THREADS": "1",
}


def mpirun(hosts, *command, **variables):
    """Starts a rank for each letter of `hosts`. Those with the same letter share memory."""
    words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for host in hosts:
        words += ["-n", "1", "env", f"SHOAL_HOST_GROUP={host}", *map(str, command), ":"]
    environment = os.environ | SETTINGS | variables
    return subprocess.run(words[:-1], env=environment, capture_output=True, text=True, timeout=120)


def play(hosts, scene, **variables):
    return mpirun(hosts, driver("act_as_ranks"), 1, scene, **variables)


@pytest.mark.parametrize("hosts", ["abc", "abaa"], ids=["mpi_alone", "with_shared_memory"])
def test_the_contract_holds(hosts):
    job = mpirun(hosts, driver("test_comm"), "--gtest_filter=*/Launched", "--gtest_color=no")
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("OK ] Groups/Failure.MismatchOfRoot/Launched") == len(hosts)


def test_a_stalled_rank_is_named_and_the_job_ends():
    job = play("aba", "stall", SHOAL_STALL_TIMEOUT="1")
    assert job.returncode == 1
    assert "error: rank 1 stalled for 1 s" in job.stderr and 'barrier for "the step"' in job.stderr


def test_a_silent_host_ends_even_a_wait_that_has_no_limit():
    job = play("ab", "freeze", SHOAL_LINK_TIMEOUT="2")
    assert job.returncode == 1
    assert "error: nothing has come from rank 1 for 2 s" in job.stderr and '"the user"' in job.stderr


def test_a_rank_may_work_on_after_the_others_have_ended():
    job = play("ab", "outlast", SHOAL_LINK_TIMEOUT="2")
    assert (job.returncode, job.stderr) == (0, "")


def test_a_program_without_the_module_says_what_to_install(tmp_path):
    job = mpirun("ab", shutil.copy(driver("act_as_ranks"), tmp_path), 1, "sum")
    assert job.returncode == 2 and "install libopenmpi-dev" in job.stderr


def test_ranks_that_mpi_numbers_otherwise_are_refused():
    job = play("ab", "sum", RANK="2", WORLD_SIZE="3", SHOAL_JOB="unused")
    assert job.returncode == 2 and "makes this rank 2 of 3, but MPI makes it" in job.stderr
