"""Jobs on two hosts, and under other launchers. All that listens on a port does so inside the cluster."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from cluster import PORT, Cluster, wait_until
from conftest import SHOAL, driver
from reference import Job
from runs import Layout, Run, assert_matches, train, train_arguments
from test_launch import PATIENCE, PROMISED_SECONDS, finish, hear
from test_launcher import SCRIPT, facts_in
from tiny_models import read_weights, tiny_model

LINK_TIMEOUT = 4
CARRIERS = {"sshd", "sshd-session", "sh", "orted", "prted"}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.boot()
        yield cluster
    finally:
        cluster.shut_down()


def assert_all_end(cluster, seconds=PROMISED_SECONDS):
    wait_until(lambda: not cluster.processes(), seconds)
    assert not cluster.processes()
    assert not cluster.shared_memory_files()


def mend_link(cluster):
    """First, the ranks beyond the break must have ended. Their carriers may wait until TCP gives up."""
    wait_until(lambda: set(cluster.processes().values()) <= CARRIERS, PATIENCE)
    assert set(cluster.processes().values()) <= CARRIERS
    cluster.kill_processes()
    cluster.ip("bob", "link set link0 up")


@pytest.fixture
def start(cluster, tmp_path):
    """Starts a command in tmp_path on the host ann. Nothing may outlast the test on either host."""

    def start(*command, **variables):
        variables |= {"SHOAL_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "link0"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = cluster.on("ann", *command, folder=tmp_path)
        return subprocess.Popen(command, env=environment, start_new_session=True, bufsize=0, **pipes)

    yield start
    try:
        assert_all_end(cluster)
    finally:
        cluster.kill_processes()
        cluster.ip("bob", "link set link0 up")


@pytest.fixture
def launch(start, tmp_path):
    def launch(*arguments, hosts="ann slots=1\nbob slots=1", **variables):
        (tmp_path / "hostfile").write_text(hosts)
        return start(SHOAL, "launch", "--hostfile", "hostfile", "--ssh_port", PORT, *arguments, **variables)

    return launch


def test_training_on_two_hosts_survives_a_cut_link_and_matches_one_host(cluster, launch, tmp_path):
    job, layout, output = Job(tiny_model("llama_tied")), Layout(3, 3), tmp_path / "out"

    def train_on_both(steps, *flags):
        arguments, _ = train_arguments(tmp_path, replace(job, steps=steps), layout, output=output)
        hosts = "bob slots=1\nann slots=2"  # Rank 0 is not where the launcher is.
        return launch(
            "shoal", *arguments, "--save-every", 4, *flags, hosts=hosts, SHOAL_LINK_TIMEOUT=LINK_TIMEOUT
        )

    broken = train_on_both(10**6)
    assert wait_until(lambda: (output / "checkpoints/step-4").exists() or broken.poll(), PATIENCE)
    cluster.ip("bob", "link set link0 down")
    code, _, errors = finish(broken)
    assert code == 1 and re.search("lost its connection|nothing has come from rank", errors), errors
    mend_link(cluster)

    steps = len(Run(output, "").metrics) + 4
    code, _, errors = finish(train_on_both(steps, "--resume"))
    assert code == 0 and "Resumed" in errors, errors
    one_host = train(tmp_path, replace(job, steps=steps), layout)
    assert_matches(Run(output, errors), one_host.trajectory(read_weights(job.model)))


def test_a_run_under_mpirun_saves_on_a_hangup_and_reports_it(launch, tmp_path):
    arguments, output = train_arguments(tmp_path, Job(tiny_model("llama_tied"), steps=10**6), Layout(3, 2))
    job = launch("shoal", *arguments)
    assert wait_until(lambda: (output / "metrics.jsonl").exists() or job.poll(), PATIENCE)
    os.killpg(job.pid, signal.SIGHUP)
    code, _, errors = finish(job)
    assert code == 128 + signal.SIGHUP and "error:" not in errors, errors
    assert (output / "checkpoints" / f"step-{len(Run(output, '').metrics)}").exists()


def test_a_torch_script_runs_over_ssh(launch, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("FROM_FILE=it's $MINE\n")
    hosts = "first slots=1\nbob slots=1"
    job = launch(SCRIPT, "describe", "add_up", "a 'b'", hosts=hosts, NCCL_DEBUG="WARN", MINE="mine")
    code, lines, errors = finish(job)
    assert code == 0 and {"0 total 3", "1 total 3"} <= set(lines), errors
    ranks = facts_in(tmp_path)
    assert [facts["host"] for facts in ranks] == ["ann", "bob"]
    assert ranks[1]["folder"] == str(tmp_path)
    assert ranks[1]["arguments"] == ["--local_rank=0", "describe", "add_up", "a 'b'"]
    expected = {"FROM_FILE": "it's mine", "NCCL_DEBUG": "WARN", "MASTER_ADDR": "ann"}
    assert ranks[1]["variables"].items() >= expected.items() and "MINE" not in ranks[1]["variables"]


@pytest.mark.parametrize(
    ("route", "victim"), [("ssh", "launcher"), ("openmpi", "launcher"), ("openmpi", "rank")]
)
def test_sigkill_leaves_nothing_on_either_host(cluster, launch, route, victim):
    job = launch("--launcher", route, SCRIPT, "wait")
    remote_rank = int(hear(job, "ready", 2)[1])
    os.kill(remote_rank if victim == "rank" else job.pid, signal.SIGKILL)
    assert_all_end(cluster)
    code, _, errors = finish(job)
    assert victim == "launcher" or (code == 1 and "error: rank 1 on bob was killed by signal 9" in errors)


@pytest.mark.parametrize("route", ["ssh", "openmpi"])
def test_one_signal_lets_remote_ranks_save(launch, route):
    job = launch("--launcher", route, SCRIPT, "wait")
    hear(job, "ready", 2)
    os.killpg(job.pid, signal.SIGTERM)
    assert finish(job)[:2] == (0, ["0 saved", "1 saved"])


def test_a_cut_link_ends_the_ranks_at_both_ends_of_ssh(cluster, launch):
    job = launch(SCRIPT, "wait", SHOAL_LINK_TIMEOUT=LINK_TIMEOUT)
    hear(job, "ready", 2)
    cluster.ip("bob", "link set link0 down")
    code, _, errors = finish(job)
    assert code == 1 and "error: ssh to bob could not connect or lost its connection" in errors
    mend_link(cluster)


def test_train_joins_the_ranks_of_mpirun_and_torchrun(start, tmp_path):
    job = Job(tiny_model("llama_tied"), steps=2)
    expected = train(tmp_path, job, Layout(3, 2)).trajectory(read_weights(job.model))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node"]
    for launcher in (MPIRUN, torchrun):
        arguments, output = train_arguments(tmp_path, job, Layout(3, 2))
        del arguments[arguments.index("--ranks") : arguments.index("--steps")]
        code, _, errors = finish(start(*launcher, 2, SHOAL, *arguments))
        assert code == 0, errors
        assert_matches(Run(output, errors), expected)


def test_a_failing_rank_ends_a_plain_mpirun_on_both_hosts(start):
    hosts = ["--host", "ann:1,bob:2", "--mca", "plm_rsh_args", f"-p {PORT}"]
    code, _, errors = finish(start(*MPIRUN, 3, *hosts, driver("act_as_ranks"), 1, "fail-while-others-hang"))
    assert code == 1 and "error: the disk is full" in errors
