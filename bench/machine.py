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


def instructions() -> list[str]:
    notable = "avx2 avx512f avx512_vnni avx512_bf16 amx_bf16 asimd asimddp bf16 sve"
    words = set(Path("/proc/cpuinfo").read_text().split())
    return [flag for flag in notable.split() if flag in words]


def multiplies_bf16() -> bool:
    return any("bf16" in flag for flag in instructions())


def describe() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    simd = instructions()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(simd) or 'no wide SIMD'}), "
        f"{len(cores())} cores, {memory / 2**30:.0f} GiB, Linux {platform.release().split('-')[0]}"
    )
