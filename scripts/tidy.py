"""CLANG_TIDY FILE...: runs clang-tidy on source files, several to a process.

A file is checked along with the rest of its unit of the unity build. Much of a run goes to walking the
precompiled header, so units with the same flags share a run, provided that they open different namespaces,
which keeps their private names apart.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUILD = Path("build")


@dataclass
class Batch:
    flags: str
    files: list[Path] = field(default_factory=list)
    scopes: set[str] = field(default_factory=set)


def flags_by_file() -> dict[Path, str]:
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    return {Path(entry["file"]): entry["command"].partition(" -o ")[0] for entry in commands}


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.*)"', unit.read_text())]


def needs_a_toolchain(file: Path) -> bool:
    return "sycl" in file.name or file.parent.name == "sycl" or file.parent.parent.name == "vendors"


def batches_of(files: list[Path]) -> list[Batch]:
    known = flags_by_file()
    batches: list[Batch] = []
    units = {source: unit for unit in known for source in sources_of(unit)}
    for file in dict.fromkeys(units.get(source, source) for source in files):
        # Code for a GPU has a compile command only where its toolchain was found.
        if file not in known and needs_a_toolchain(file):
            continue
        text = "".join(source.read_text() for source in sources_of(file))
        scopes = set(re.findall(r"^namespace ([\w:]+)", text, re.MULTILINE))
        # Highway's files include themselves, and names in `shoal` itself would hide those of other files.
        is_alone = "foreach_target" in text or "int main(" in text or not scopes or "shoal" in scopes
        flags = str(file) if is_alone or file not in known else known[file]
        batch = next((one for one in batches if one.flags == flags and not one.scopes & scopes), None)
        if batch is None:
            batches.append(batch := Batch(flags))
        batch.files.append(file)
        batch.scopes |= scopes
    return batches


def main(program: str, *names: str) -> int:
    def passes(batch: Batch) -> bool:
        first, *others = batch.files
        included = [f"--extra-arg=-include{file}" for file in others]
        words = [program, "-p", BUILD, "--quiet", "--checks=-bugprone-suspicious-include", *included, first]
        return subprocess.run(list(map(str, words)), check=False).returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, batches_of([Path(name).absolute() for name in names])))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
