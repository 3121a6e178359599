"""The hardware that this process may use."""

import os
import platform
import re
from pathlib import Path


def cores() -> list[frozenset[int]]:
    """The allowed logical CPUs, grouped by physical core."""
    groups: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        groups.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    return [frozenset(group) for group in groups.values()]


def cores_of_rank(rank: int, ranks: int) -> list[frozenset[int]]:
    """An equal share of the cores. Ranks that outnumber the cores share them."""
    allowed = cores()
    share = max(1, len(allowed) // ranks)
    first = rank * share % len(allowed)
    return allowed[first : first + share]


def describe() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)
    words = set(cpuinfo.split())
    simd = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve") if flag in words]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(simd) or 'no wide SIMD'}), "
        f"{len(cores())} cores, {memory / 2**30:.0f} GiB, Linux {platform.release()}"
    )
