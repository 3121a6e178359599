"""Two hosts on this machine: network namespaces joined by one link, each with a real sshd.

Each also has its own host name, /run, /dev/shm and list of users, whose home is a temporary folder. Nothing
outside the namespaces changes, and they go when their processes do.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BUILD

ADDRESSES = {"ann": "10.0.0.1", "bob": "10.0.0.2"}
PORT = 2222
UNPACKED = BUILD / "openssh-server"  # By ./run test.
UNSHARE = ["unshare", "--net", "--uts", "--mount"]

BOOT = """set -e
hostname "$1"
ip link set lo up
for file in passwd shadow hosts; do mount --bind "$2/$file" "/etc/$file"; done
for folder in /run /dev/shm; do mount -t tmpfs none "$folder"; done
mkdir /run/sshd /run/tmp
exec "$3" -D -f "$2/sshd_config" -E "$2/$1.log"
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def find_sshd():
    """Skips the test unless a cluster can be made."""
    sshd = shutil.which("sshd", path=f"{UNPACKED}/usr/sbin:/usr/sbin")
    missing = [name for name in ("ip", "unshare", "nsenter", "ssh", "mpirun") if not shutil.which(name)]
    if missing or not sshd:
        pytest.skip(f"two hosts need {missing or 'sshd'}, which ./run test provides")
    trial = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"network namespaces cannot be made here: {trial.stderr.strip()}")
    return sshd


def write_settings(folder):
    keys = folder / ".ssh"
    keys.mkdir()
    for key in ("host", "id_ed25519"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / key], check=True)
    (keys / "known_hosts").write_text("* " + (keys / "host.pub").read_text())
    # "first" is a name that only ssh knows.
    (keys / "config").write_text("KexAlgorithms curve25519-sha256\nHost first\n  HostName ann\n")
    (folder / "passwd").write_text(f"root:*:0:0::{folder}:/bin/sh\nsshd:*:99:99::/run/sshd:/bin/false\n")
    (folder / "shadow").write_text("root:*:::::::\n")
    names = {"localhost": "127.0.0.1"} | ADDRESSES
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    settings = [f"Port {PORT}", f"HostKey {keys}/host", f"AuthorizedKeysFile {keys}/id_ed25519.pub"]
    settings += ["StrictModes no", "PasswordAuthentication no", "SetEnv TMPDIR=/run/tmp"]
    for part in ("session", "auth"):  # Later versions of OpenSSH are several programs.
        if (program := UNPACKED / f"usr/lib/openssh/sshd-{part}").exists():
            settings.append(f"Sshd{part}Path {program}")
    (folder / "sshd_config").write_text("\n".join(settings) + "\n")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.servers = {}

    def boot(self):
        sshd = find_sshd()
        write_settings(self.folder)
        for host in ADDRESSES:
            self.servers[host] = subprocess.Popen([*UNSHARE, "sh", "-c", BOOT, "-", host, self.folder, sshd])
        for host in ADDRESSES:
            log = self.folder / f"{host}.log"
            assert wait_until(lambda log=log: log.exists() and "listening" in log.read_text(), 30)
        self.ip("ann", f"link add link0 type veth peer name link0 netns {self.servers['bob'].pid}")
        for host, address in ADDRESSES.items():
            self.ip(host, f"address add {address}/24 dev link0")
            self.ip(host, "link set link0 up")

    def shut_down(self):
        self.kill_processes()
        for server in self.servers.values():
            server.kill()
            server.wait()

    def on(self, host, *command, folder="/"):
        """The command line that runs `command` there."""
        enter = [
            "nsenter",
            "--target",
            self.servers[host].pid,
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            folder,
        ]
        return [str(word) for word in (*enter, f"HOME={self.folder}", "TMPDIR=/run/tmp", *command)]

    def ip(self, host, arguments):
        subprocess.run(self.on(host, "ip", *arguments.split()), check=True)

    def processes(self):
        """The names of all that run on the hosts, by id, without the two servers."""
        networks = {os.readlink(f"/proc/{server.pid}/ns/net") for server in self.servers.values()}
        assert os.readlink("/proc/self/ns/net") not in networks
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") in networks:
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        servers = [server.pid for server in self.servers.values()]
        return {process: name for process, name in found.items() if process not in servers}

    def kill_processes(self):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def shared_memory_files(self):
        return [
            file
            for server in self.servers.values()
            for file in Path(f"/proc/{server.pid}/root/dev/shm").iterdir()
        ]
