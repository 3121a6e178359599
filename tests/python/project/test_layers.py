"""Includes point down the layers, which docs/architecture.md draws."""

import re

from conftest import ROOT

SOURCE = ROOT / "src" / "shoal"
FILES = sorted(path for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp", ".cu"))

# From the lowest up. Folders on one row do not include each other.
ROWS = [
    "core",
    "backend/kernels/common",
    "backend/kernels/cpu backend/kernels/gpu",
    "backend/accelerator backend/kernels/cuda backend/kernels/sycl",
    "backend/ops backend/comm",
    "backend/vendors/common",
    "backend/vendors/cuda backend/vendors/xpu",
    "io/hub io/text io/config io/swap",
    "io/data io/checkpoint io/grammar",
    "io/data_files",
    "parallel",
    "nn",
    "models",
    "inference",
    "training/optim training/planner training/rewards",
    "training/zero",
    "training/memory training/deepspeed",
    "training/engine",
    "training/objectives training/interop training/report",
    "training/trainer",
    "frontends/launch frontends/serve",
    "frontends/cli frontends/library",
]
ROW_OF = {folder: row for row, folders in enumerate(ROWS) for folder in folders.split()}


def layer_of(path):
    return next(folder for folder in ROW_OF if path.startswith(folder + "/"))


def test_a_folder_includes_only_lower_rows():
    assert {layer_of(str(file.relative_to(SOURCE))) for file in FILES} == set(ROW_OF)
    for file in FILES:
        own = layer_of(str(file.relative_to(SOURCE)))
        for header in re.findall(r'#include "shoal/(.*/.*?)"', file.read_text()):
            other = layer_of(header)
            assert other == own or ROW_OF[other] < ROW_OF[own], f"{file} includes {header}"


def test_slow_headers_and_openmp_stay_in_their_files():
    def users(pattern):
        return [str(file.relative_to(SOURCE)) for file in FILES if re.search(pattern, file.read_text())]

    assert [file for file in users(r"#include <torch/(?!version)") if "/vendors/" not in file] == [
        "backend/ops/autograd.cpp",
        "backend/ops/markers.cpp",
    ]
    assert users(r"GOMP_[a-z]|#pragma omp|at::parallel_for") == ["core/parallel.cpp"]
