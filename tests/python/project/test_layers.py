"""Includes point down the rows that docs/architecture.md lists."""

import re

from conftest import ROOT

SOURCE = ROOT / "src" / "shoal"
FILES = sorted(path for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp", ".cu"))


def documented_rows():
    table = re.findall(
        r"^\| (\d+) \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE
    )
    return {folder: int(row) for row, folders in table for folder in re.findall(r"`(.*?)`", folders)}


def layer_of(path, rows):
    return next(folder for folder in rows if path.startswith(folder + "/"))


def test_a_folder_includes_only_lower_rows():
    rows = documented_rows()
    assert {layer_of(str(file.relative_to(SOURCE)), rows) for file in FILES} == set(rows)
    for file in FILES:
        own = layer_of(str(file.relative_to(SOURCE)), rows)
        for header in re.findall(r'#include "shoal/(.*/.*?)"', file.read_text()):
            other = layer_of(header, rows)
            assert other == own or rows[other] < rows[own], f"{file} includes {header}"


def test_slow_headers_and_openmp_stay_in_their_files():
    def users(pattern):
        return [str(file.relative_to(SOURCE)) for file in FILES if re.search(pattern, file.read_text())]

    assert [file for file in users(r"#include <torch/(?!version)") if "/vendors/" not in file] == [
        "backend/ops/autograd.cpp",
        "backend/ops/markers.cpp",
    ]
    assert users(r"GOMP_[a-z]|#pragma omp|at::parallel_for") == ["core/parallel.cpp"]
