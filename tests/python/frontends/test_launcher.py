"""`shoal launch` on one host."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from cluster import wait_until
from conftest import SHOAL
from test_launch import PROMISED_SECONDS, finish, hear, running

SCRIPT = Path(__file__).with_name("rank_script.py")

# As much of srun as the launcher relies on: task i runs on the i-th node listed, and SIGUSR2 reaches all.
MOCK_SRUN = """\
import itertools, os, signal, subprocess, sys
flags = dict(word[2:].split("=") for word in itertools.takewhile(lambda word: word[0] == "-", sys.argv[1:]))
nodes = flags["nodelist"].split(",")
names = list(dict.fromkeys(nodes))
counts = ",".join(str(nodes.count(name)) for name in names)
step = {"STEP_NUM_TASKS": flags["ntasks"], "STEP_TASKS_PER_NODE": counts}
tasks = []
for task, node in enumerate(nodes):
    place = step | {"PROCID": task, "LOCALID": nodes[:task].count(node), "NODEID": names.index(node)}
    variables = os.environ | {f"SLURM_{name}": str(value) for name, value in place.items()}
    tasks.append(subprocess.Popen(sys.argv[1 + len(flags) :], env=variables))
signal.signal(signal.SIGUSR2, lambda number, _: [task.send_signal(number) for task in tasks])
sys.exit(max(task.wait() for task in tasks))
"""


def facts_in(folder):
    """What each rank wrote in the scene "describe"."""
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank*.json"))]


@pytest.fixture
def launch(tmp_path):
    """Starts the launcher in tmp_path, in a process group of its own. No process may outlast the test."""
    mark = uuid.uuid4().hex
    usual = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "CUDA_"))}
    usual |= {"TEST_MARK": mark, "SHOAL_PYTHON": sys.executable, "HOME": tmp_path, "TMPDIR": tmp_path}

    def launch(*arguments, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [SHOAL, "launch", *map(str, arguments)]
        return subprocess.Popen(
            command, env=usual | variables, cwd=tmp_path, start_new_session=True, bufsize=0, **pipes
        )

    yield launch
    wait_until(lambda: not running(mark), PROMISED_SECONDS)
    left = running(mark)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert not left


def test_a_script_gets_its_arguments_untouched_and_deepspeeds_variables(launch, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("NCCL_DEBUG=INFO\n")
    own = ["describe", "--my_flag", "--num_gpus=9", "--help", "", "[a,b]", "--", "train"]
    job = launch("-q", "--include", "localhost:1,3", "--master_port=123", SCRIPT, *own)
    assert finish(job) == (0, ["0 described", "1 described"], "")
    for rank, facts in enumerate(facts_in(tmp_path)):
        assert facts["arguments"] == [f"--local_rank={rank}", *own]
        assert facts["cpus"] == sorted(os.sched_getaffinity(0))
        expected = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "123"}
        expected |= {"CUDA_VISIBLE_DEVICES": "1,3", "NCCL_DEBUG": "INFO"}
        assert facts["variables"].items() >= expected.items()


def test_a_module_in_its_environment_with_logs(launch, tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    (tmp_path / "activate").write_text(f'export PATH="{Path(sys.executable).parent}:$PATH" ENTERED=$#\n')
    flags = ["--module", "--no_local_rank", "--venv_script", "activate", "--enable_each_rank_log", "my logs"]
    job = launch("--num_gpus", 2, *flags, "rank_script", "describe")
    assert finish(job) == (0, [], "ranks: 2 on localhost\n")
    logs = sorted((tmp_path / "my logs").iterdir())
    assert [log.read_text() for log in logs] == ["0 described\n", "1 described\n"]
    assert re.fullmatch(r"\d{14}_rank1\.log", logs[1].name)
    assert [(facts["arguments"], facts["variables"]["ENTERED"]) for facts in facts_in(tmp_path)] == [
        (["describe"], "0")
    ] * 2


def test_no_ssh_starts_this_hosts_share_of_an_executable(launch, tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=2\n")
    flags = ["-q", "-H", "hosts", "--no_ssh", "--node_rank", 1, "--no_python", "--no_local_rank"]
    job = launch(*flags, "sh", "-c", "echo $RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT")
    assert finish(job) == (0, ["1 3 a:29500", "2 3 a:29500"], "")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_bound_ranks_have_their_own_cpus_and_memory(launch, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    flags = ["--num_gpus", 2, "--bind_cores_to_rank", "--bind_core_list", f"{cpus[0]},{cpus[1]}"]
    # The variable makes OpenMP bind the launcher itself as it is loaded.
    assert finish(launch(*flags, SCRIPT, "describe", OMP_PROC_BIND="true"))[0] == 0
    ranks = facts_in(tmp_path)
    assert sorted(facts["cpus"] for facts in ranks) == [[cpu] for cpu in cpus]
    assert [facts["variables"]["OMP_NUM_THREADS"] for facts in ranks] == ["1", "1"]
    if ranks[0]["memory"] and "Seccomp:\t0" in Path("/proc/self/status").read_text():
        assert ranks[0]["memory"].startswith("prefer:")


def test_two_jobs_have_their_own_ports_and_names(launch, tmp_path):
    show = ["-q", "--no_python", "--no_local_rank", "sh", "-c", "echo $MASTER_PORT $SHOAL_JOB; cat"]
    jobs = [launch("--num_gpus", 1, *show, MASTER_PORT="29500") for _ in range(2)]
    words = [word for job in jobs for word in job.stdout.readline().split()]
    assert len(set(words)) == 4
    assert [finish(job)[0] for job in jobs] == [0, 0]


def test_a_failing_rank_ends_the_job_with_its_code(launch):
    assert finish(launch("-q", "--num_gpus", 3, SCRIPT, "fail")) == (
        7,
        [],
        "error: rank 1 exited with code 7\n",
    )


@pytest.mark.parametrize("victim", ["rank", "keeper", "launcher", "process group"])
def test_sigkill_leaves_not_even_a_grandchild(launch, tmp_path, victim):
    job = launch("-q", "--num_gpus", 2, "--save_pid", SCRIPT, "wait")
    rank = int(hear(job, "ready", 2)[1])
    pid_file = tmp_path / f"{job.pid}.deepspeed"
    assert pid_file.read_text() == str(job.pid)
    keeper = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{rank}/status").read_text())[1])
    os.kill(
        {"rank": rank, "keeper": keeper, "launcher": job.pid, "process group": -job.pid}[victim],
        signal.SIGKILL,
    )
    code, _, errors = finish(job, PROMISED_SECONDS)  # The grandchildren hold the pipes open.
    if victim in ("rank", "keeper"):
        assert code == 1 and re.fullmatch("error: .* was killed by signal 9 .*\n", errors)
    assert victim == "keeper" or not pid_file.exists()


def test_srun_places_the_ranks_and_lets_them_save(launch, tmp_path):
    (tmp_path / "srun").write_text(f"#!{sys.executable}\n{MOCK_SRUN}")
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "hosts").write_text("a slots=1\nb slots=2\n")
    flags = ["-q", "-H", "hosts", "--launcher", "slurm", "--launcher_args", "--job-name=my_job"]
    job = launch(*flags, SCRIPT, "describe", "wait", PATH=f"{tmp_path}:{os.environ['PATH']}", RANK="5")
    lines = [job.stdout.readline() for _ in range(6)]
    assert sum(b"ready" in line for line in lines) == 3
    job.terminate()
    assert finish(job) == (0, ["0 saved", "1 saved", "2 saved"], "")
    places = [
        [facts["variables"][name] for name in ("CROSS_RANK", "LOCAL_RANK")] for facts in facts_in(tmp_path)
    ]
    assert places == [["0", "0"], ["1", "0"], ["1", "1"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--autotuning", "tune", SCRIPT], "--autotuning is not supported"),
        (["--num_gpu", 2, SCRIPT], "did you mean --num-gpus?"),
        (["--hostfile", "absent", SCRIPT], "absent"),
        (["absent.py"], 'cannot find the script "absent.py"'),
        (["--num_gpus", 2], "name a program"),
    ],
)
def test_bad_input_is_refused_by_name(launch, arguments, message):
    code, _, errors = finish(launch(*arguments))
    assert code == 2 and message in errors
