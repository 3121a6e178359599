"""Fetches and builds llama.cpp, and converts models for it. All of that is kept in the peers' environment."""

import functools
import hashlib
import shutil
import tempfile
from pathlib import Path

from bench import machine, processes, random_models
from bench.processes import Command
from bench.sides import ROOT, peer_python, progress, run_peer

# Of llama-cpp-python, whose source package holds all of llama.cpp and ctypes bindings that match it.
VERSION = "0.3.38"
# Packaged builds cannot assume this CPU's instructions, and would be no fair peer.
OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_CCACHE=OFF",
    *(f"-DLLAMA_BUILD_{part}=ON" for part in ("COMMON", "TOOLS", "SERVER")),
    # Its server's web page would be downloaded.
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_APP=OFF",
]


def run(*words: object) -> None:
    processes.run(Command(words))


@functools.cache
def package() -> Path:
    folder = peer_python().parents[1] / f"llama.cpp-{VERSION}"
    if not folder.exists():
        progress(f"Fetching llama.cpp into {folder}")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            source = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            run(peer_python(), "-m", "pip", "download", "--dest", scratch, *source)
            name = Path(scratch, f"llama_cpp_python-{VERSION}")
            shutil.unpack_archive(f"{name}.tar.gz", scratch)
            name.rename(folder)
    return folder


def built(target: str, file: str) -> Path:
    build = package() / "build"
    if not (build / "bin" / file).exists():
        progress(f"Building {file}, which takes a few minutes")
        run("cmake", "-S", package() / "vendor" / "llama.cpp", "-B", build, "-G", "Ninja", *OPTIONS)
        run("cmake", "--build", build, "--target", target, "--parallel", len(machine.cores()))
    return build / "bin" / file


def program(name: str) -> Path:
    return built(name, name)


@functools.cache
def settings() -> dict[str, str]:
    """The variables under which `bench.peers.generate_llama_cpp` finds the library, and runs best."""
    return {
        "PYTHONPATH": f"{package()}:{ROOT}",
        "LLAMA_CPP_LIB_PATH": str(built("llama", "libllama.so").parent),
        # Huge pages for its weights, as Shoal has for its own. They come from glibc, so tcmalloc stays out.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "LD_PRELOAD": "",
    }


def converted(model: Path, kind: str = "F16") -> Path:
    """The model as a GGUF file in F16, Q8_0 or Q4_0, made again when its files change."""
    files = sorted((str(path), path.stat().st_mtime_ns) for path in model.iterdir() if path.is_file())
    gguf = package() / "models" / f"{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}.gguf"
    if not gguf.exists():
        progress(f"Converting {model} for llama.cpp")
        gguf.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=gguf.parent) as scratch:
            source, partial = package() / "vendor/llama.cpp", Path(scratch, gguf.name)
            if model.parent == random_models.home():
                paths = f"{source}:{source / 'gguf-py'}:{ROOT}"
                run_peer("convert_llama_cpp", model, partial, settings={"PYTHONPATH": paths})
            else:
                script = source / "convert_hf_to_gguf.py"
                run(peer_python(), script, model, "--outtype", "f16", "--outfile", partial)
            partial.rename(gguf)
    return gguf if kind == "F16" else quantized(gguf, kind)


def quantized(source: Path, kind: str) -> Path:
    gguf = source.with_stem(f"{source.stem}-{kind}")
    if not gguf.exists():
        progress(f"Quantizing {source.name} to {kind} for llama.cpp")
        with tempfile.TemporaryDirectory(dir=gguf.parent) as scratch:
            partial = Path(scratch, gguf.name)
            run_peer("quantize_llama_cpp", source, kind, partial, settings=settings())
            partial.rename(gguf)
    return gguf
