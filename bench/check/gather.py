"""python -m bench.check.gather FOLDER PACKAGE...

Copies Debian packages' headers and libraries, xgrammar's source and the tests' pure-Python packages into a
folder that works wherever it is put, on a machine with this architecture and no older C library.
"""

import importlib.metadata
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

from bench import processes
from bench.processes import BenchError, Command
from bench.sides import ROOT

PACKAGES_FILE = "python-packages.zip"
PYTHON_PACKAGES = ["pytest", "peft", "transformers"]
LIBRARIES = Path("lib", sysconfig.get_config_var("MULTIARCH") or "")
WANTED = re.compile(r"/usr/(include/.*|.*/(cmake|pkgconfig)/.*|lib/.*\.so|lib/.*/libg(test|mock)\w*\.a)")
# They belong to the other machine's compiler and loader.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so.*)")


def output_of(*words: object) -> str:
    return processes.run(Command(words)).stdout


def copy_binary(source: Path, target: Path, folder: Path) -> None:
    """With every library that it loads, which it then finds from its own place."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    output_of("patchelf", "--set-rpath", f"$ORIGIN:$ORIGIN/../{LIBRARIES}", target)
    for name, path in re.findall(r"(\S+) => (/\S+)", output_of("ldd", source)):
        if not SYSTEM_LIBRARY.fullmatch(name):
            copy_binary(Path(path), folder / LIBRARIES / name, folder)


def relocatable(description: str, depth: int) -> str:
    """A .pc file, less what only a static link would need."""
    text = re.sub(r"^Requires\.private:.*\n", "", description, flags=re.MULTILINE)
    return re.sub(r"(=|-I|-L)/usr\b", r"\1${pcfiledir}" + "/.." * depth, text)


def copy_package(package: str, folder: Path) -> None:
    for source in map(Path, output_of("dpkg", "--listfiles", package).splitlines()):
        if not WANTED.fullmatch(str(source)) or not source.is_file():
            continue
        place = source.relative_to("/usr")
        target = folder / place
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".so":
            # The linker, the loader and CMake's package files each have their own name for it.
            real = source.resolve()
            copy_binary(real, target.with_name(real.name), folder)
            for alias in source.parent.glob(f"{source.name}*"):
                if alias.name != real.name:
                    target.with_name(alias.name).unlink(missing_ok=True)
                    target.with_name(alias.name).symlink_to(real.name)
        elif source.suffix == ".pc":
            target.write_text(relocatable(source.read_text(), len(place.parent.parts)))
        else:
            shutil.copy(source, target)


def pure_python_files(wanted: list[str]) -> dict[str, Path]:
    """Of these packages and all that they require. Compiled ones, torch included, must be on the machine."""
    files: dict[str, Path] = {}
    waiting, seen = list(wanted), set()
    while waiting:
        name = waiting.pop().lower().replace("_", "-")
        if name in seen:
            continue
        seen.add(name)
        try:
            package = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:  # It is for another platform.
            continue
        own = [file for file in package.files or [] if file.suffix != ".pyc" and file.parts[0] != ".."]
        if not any(".so" in file.suffixes for file in own):
            files |= {str(file): Path(file.locate()) for file in own}
            needs = [line for line in package.requires or [] if "extra ==" not in line]
            waiting += [re.split(r"[^\w.-]", line)[0] for line in needs]
    return files


def gather(folder: Path, packages: list[str]) -> None:
    if folder.exists():
        raise BenchError(f"{folder} exists; remove it, or name a new folder")
    for package in packages:
        copy_package(package, folder)
    copy_binary(Path("/usr/bin/pkg-config"), folder / "bin" / "pkg-config", folder)
    grammar = ["--no-deps", "--no-binary", "xgrammar", "-r", ROOT / "requirements-grammar.txt"]
    output_of(sys.executable, "-m", "pip", "download", *grammar, "--dest", folder / "share")
    with zipfile.ZipFile(
        folder / PACKAGES_FILE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
    ) as archive:
        for name, path in pure_python_files(PYTHON_PACKAGES).items():
            archive.write(path, name)
    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    print(f"{folder} holds {size / 2**20:.0f} MiB. On the other machine, name it in CMAKE_PREFIX_PATH.")


if __name__ == "__main__":
    with processes.as_program():
        gather(Path(sys.argv[1]).absolute(), sys.argv[2:])
