import gc
import os
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHOAL_BUILD", ROOT / "build"))
SHOAL = BUILD / "bin" / "shoal"
JOB_PYTHONPATH = f"{ROOT / 'python'}:{ROOT / 'tests' / 'python' / 'startup'}"
_needs_downloads = False  # Whether the test that is running is heavy.

# Tests that run side by side would spend their cores on each other's spinning threads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Under nohup or in a script's background, the programs that tests start would inherit an ignored signal.
# They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes many lasting objects, which the collector need not scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the programs that tests start out of the user's cache."""
    os.environ["SHOAL_CACHE"] = str(tmp_path_factory.mktemp("shoal-cache"))


def driver(name):
    """A program from tests/cpp/*/drivers."""
    return BUILD / "tests" / name


def preloading(name, folder):
    """Builds tests/python/NAME.c in the folder, and gives the variable that loads it into a program."""
    source, library = Path(__file__).with_name(f"{name}.c"), folder / f"{name}.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


def hub_model(name, patterns=("*.json", "*.jinja", "*.safetensors")):
    """The folder of a real model, or a skip where the hub cannot serve it. A heavy test fails there."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except OSError as error:
        (pytest.fail if _needs_downloads else pytest.skip)(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def open_page():
    """Opens an address in Chromium. Playwright runs an event loop, which must not outlive the module."""
    from browser import start_browser

    with start_browser() as browser:
        yield browser.open


def children(pid):
    """No ids if the process has ended."""
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def is_sanitized():
    return "-fsanitize" in (BUILD / "CMakeCache.txt").read_text()


@pytest.hookimpl(tryfirst=True)  # Before the fixtures, which may download.
def pytest_runtest_setup(item):
    global _needs_downloads
    _needs_downloads = item.get_closest_marker("heavy") is not None
    if item.get_closest_marker("unsanitized") and is_sanitized():
        pytest.skip("sanitizers take memory and time of their own")
