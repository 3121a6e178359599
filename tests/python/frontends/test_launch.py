"""Ranks as real processes: joining, failing, dying and stopping."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from conftest import driver
from user_jobs import OWN_NETWORK, succeed

PROMISED_SECONDS = 5  # From a death to the end of the job.
PATIENCE = 60  # For whatever includes starting up.
LONGER_THAN_AN_ECHO = 0.3


def running(mark):
    """The ids of the processes whose environment holds the mark."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


@pytest.fixture
def start():
    """Starts the driver in a process group of its own. No process may be left when the test ends."""
    mark = uuid.uuid4().hex

    def start(ranks, scene, descriptors=(), **variables):
        environment = {**os.environ, "TEST_MARK": mark, **{k: str(v) for k, v in variables.items()}}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [driver("act_as_ranks"), str(ranks), scene]
        return subprocess.Popen(
            command, env=environment, start_new_session=True, bufsize=0, pass_fds=descriptors, **pipes
        )

    yield start
    left = running(mark)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert not left


def finish(process, timeout=PATIENCE):
    """Waits until every process that shares its output has ended."""
    output, errors = process.communicate(timeout=timeout)
    return process.returncode, sorted(output.decode().splitlines()), errors.decode()


def hear(process, word, count):
    """Reads `count` lines of "RANK WORD ...", and returns their last words by rank."""
    lines = []
    for _ in range(count):
        assert select.select([process.stdout], [], [], PATIENCE)[0]
        lines.append(process.stdout.readline().decode().split())
        assert lines[-1][1] == word
    return {int(line[0]): line[-1] for line in lines}


def test_two_jobs_run_side_by_side_even_under_one_inherited_name(start):
    two, three = (start(ranks, "sum", SHOAL_JOB="same") for ranks in (2, 3))
    assert finish(two) == (0, ["0 of 2: 3", "1 of 2: 3"], "")
    assert finish(three) == (0, ["0 of 3: 6", "1 of 3: 6", "2 of 3: 6"], "")


def test_without_a_launcher_there_is_one_rank(start):
    assert finish(start(1, "sum")) == (0, ["0 of 1: 1"], "")
    assert finish(start(1, "all-reject")) == (2, [], "error: no such file\n")


def test_ranks_of_another_launcher_join_and_notice_a_death(start):
    job = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "MASTER_ADDR": "localhost", "MASTER_PORT": os.getpid()}
    ranks = [start(1, "train", RANK=rank, LOCAL_RANK=rank, **job) for rank in range(3)]
    for rank in ranks:
        hear(rank, "ready", 1)
    ranks.pop().kill()
    for rank in ranks:
        code, _, errors = finish(rank, PROMISED_SECONDS)
        assert code == 1
        assert re.fullmatch(r'error: .*rank 2 ended or left .* "the total"\n', errors)


TWO_JOINED = [(0, ["0 of 2: 3"], ""), (0, ["1 of 2: 3"], "")]


def test_ranks_of_mpich_and_mvapich_join(start):
    def as_hydra(rank):
        """It names the job only by holding the other end of each rank's socket."""
        ours, theirs = socket.socketpair()
        place = {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}
        with ours, theirs:
            return start(1, "sum", [theirs.fileno()], PMI_FD=theirs.fileno(), **place)

    assert [finish(rank) for rank in [as_hydra(0), as_hydra(1)]] == TWO_JOINED
    job = {"MV2_COMM_WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": os.getpid()}
    ranks = [start(1, "sum", MV2_COMM_WORLD_RANK=rank, **job) for rank in range(2)]
    assert [finish(rank) for rank in ranks] == TWO_JOINED


def test_ranks_without_a_local_size_count_their_hosts_and_all_learn_the_result(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    ranks = [start(1, "sum", RANK=rank, SHOAL_HOST_GROUP=host, **job) for rank, host in enumerate("aba")]
    for rank, here in zip(ranks, (2, 1, 2), strict=True):
        code, _, errors = finish(rank)
        assert code == 2
        assert f"WORLD_SIZE=3 spans several hosts (this one has {here} of its ranks)" in errors


def test_ranks_join_at_their_own_hosts_address_and_are_refused_at_anothers():
    script = """ip address add 10.9.9.1 dev lo
        export WORLD_SIZE=2 MASTER_ADDR=10.9.9.1 MASTER_PORT=29500 LOCAL_RANK=0
        RANK=1 "$0" 1 sum & RANK=0 "$0" 1 sum; wait
        RANK=1 MASTER_ADDR=10.9.9.2 "$0" 1 sum 2>&1; test $? = 2"""
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode != 0:
        pytest.skip("network namespaces cannot be made here")
    output = succeed(*OWN_NETWORK, "sh", "-c", script, driver("act_as_ranks")).splitlines()
    assert sorted(output[:2]) == ["0 of 2: 3", "1 of 2: 3"]
    assert output[2].startswith("error: the job of RANK=1 and WORLD_SIZE=2 spans several hosts")


@pytest.mark.parametrize(
    ("variables", "code", "message"),
    [
        ({"RANK": 0}, 2, "set both RANK and WORLD_SIZE"),
        ({"RANK": "0x", "WORLD_SIZE": 2}, 2, 'RANK is "0x"'),
        ({"RANK": 2, "WORLD_SIZE": 2}, 2, "RANK=2 must be below WORLD_SIZE=2"),
        ({"RANK": 0, "WORLD_SIZE": 2}, 2, "SHOAL_JOB, or MASTER_ADDR and MASTER_PORT"),
        ({"PMI_RANK": 3, "PMI_SIZE": 4}, 2, "PMI_RANK=3 and PMI_SIZE=4"),
        ({"MV2_COMM_WORLD_RANK": 0, "MV2_COMM_WORLD_SIZE": 2}, 2, "MV2_COMM_WORLD_RANK=0 and"),
        ({"PMI_ID": 0, "MPI_LOCALNRANKS": 2}, 2, "MPI_LOCALNRANKS=2"),
        ({"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, 2, "spans several hosts"),
        ({"RANK": 2, "WORLD_SIZE": 4, "LOCAL_RANK": 0}, 2, "spans several hosts"),
        ({"RANK": 0, "WORLD_SIZE": 2, "SHOAL_JOB": uuid.uuid4(), "SHOAL_JOIN_TIMEOUT": 1}, 1, "rank 1 of 2"),
    ],
)
def test_an_environment_that_cannot_work_is_explained(start, variables, code, message):
    result = finish(start(1, "sum", **variables))
    assert result[0] == code
    assert message in result[2]


@pytest.mark.parametrize(
    ("scene", "code", "error"),
    [
        ("all-reject", 2, "no such file"),
        ("fail-before-joining", 2, "no such file"),
        ("fail-slowly", 1, "the disk is full\non two lines"),
        ("fail-while-others-hang", 1, "the disk is full\non two lines"),
        ("mismatch", 1, 'the ranks disagree: rank 0 .* "the step", but rank 1 .* "something else"'),
        ("crash", 1, r"rank 1 was killed by signal 10 \(.*\)"),
        ("exit", 7, "rank 1 exited with code 7"),
        ("leave", 1, '.*rank 1 .*ended or left .* "the step"'),
    ],
)
def test_the_first_real_error_is_printed_once(start, scene, code, error):
    result = finish(start(3, scene))
    assert re.fullmatch(f"error: {error}\n", result[2])
    assert result[0] == code


def test_an_impossible_rank_count_is_refused(start):
    assert finish(start(0, "sum")) == (2, [], "error: cannot start 0 ranks; choose from 1 to 1024\n")


def test_a_killed_rank_is_named_with_its_memory(start):
    job = start(2, "train")
    victim = int(hear(job, "ready", 2)[1])
    time.sleep(0.3)  # The launcher samples memory.
    anonymous_kib = int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{victim}/status").read_text())[1])
    os.kill(victim, signal.SIGKILL)
    code, _, errors = finish(job, PROMISED_SECONDS)
    said = re.fullmatch(r"error: rank 1 was killed by signal 9 .* using ([\d.]+) MiB; .*memory\n", errors)
    assert float(said[1]) == pytest.approx(anonymous_kib / 1024, abs=5)
    assert code == 1


def test_a_killed_launcher_leaves_nothing(start):
    job = start(2, "train")
    for rank in hear(job, "ready", 2).values():
        shared = [line for line in Path(f"/proc/{rank}/maps").read_text().splitlines() if " rw-s " in line]
        assert shared
        assert all("/memfd:" in line for line in shared)
    job.kill()
    assert finish(job, PROMISED_SECONDS) == (-signal.SIGKILL, [], "")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(("variables", "bound"), [({}, True), ({"SHOAL_BIND": "Off"}, False)])
def test_ranks_are_bound_unless_that_is_turned_off(start, variables, bound):
    job = start(2, "train", **variables)
    first, second = (os.sched_getaffinity(int(rank)) for rank in hear(job, "ready", 2).values())
    job.kill()
    finish(job)
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) == bound


def as_kill(job):
    job.terminate()


def as_terminal(job):
    os.killpg(job.pid, signal.SIGINT)


def as_timeout(job):
    job.terminate()
    os.killpg(job.pid, signal.SIGTERM)


@pytest.mark.parametrize("interrupt", [as_kill, as_terminal, as_timeout])
@pytest.mark.parametrize("ranks", [1, 2])
def test_one_signal_lets_the_ranks_save(start, ranks, interrupt):
    job = start(ranks, "train")
    hear(job, "ready", ranks)
    interrupt(job)
    hear(job, "saving", ranks)
    time.sleep(LONGER_THAN_AN_ECHO)
    assert finish(job) == (0, ["0 saved"], "")


def test_a_rank_that_reports_the_stop_signal_does_not_cut_the_save_short(start):
    job = start(2, "train-and-return-signal")
    hear(job, "ready", 2)
    job.terminate()
    hear(job, "saving", 2)
    time.sleep(1.5)  # Longer than ranks get after a failure.
    assert finish(job) == (128 + signal.SIGTERM, ["0 saved"], "")


@pytest.mark.parametrize(("ranks", "code"), [(1, -signal.SIGINT), (2, 128 + signal.SIGINT)])
def test_a_second_signal_ends_the_job_unsaved(start, ranks, code):
    job = start(ranks, "train")
    hear(job, "ready", ranks)
    as_terminal(job)
    hear(job, "saving", ranks)
    time.sleep(LONGER_THAN_AN_ECHO)
    as_terminal(job)
    job.wait(PROMISED_SECONDS)
    assert finish(job)[:2] == (code, [])
