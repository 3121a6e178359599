"""The manual's links lead somewhere, and it agrees with the program about the flags."""

import functools
import re
import subprocess

import pytest
from conftest import ROOT, SHOAL

PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(ROOT.glob("docs/*.md")),
]
COMMANDS = ["train", "plan", "generate", "serve", "export", "import", "preview", "tokenize"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


@functools.cache
def flags_of(command):
    text = subprocess.run([SHOAL, command, "--help"], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"(?:^  |,)(--[\w-]+)", text, re.MULTILINE)) - {"--help"}


def test_every_link_has_its_target():
    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, target, anchor)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_all_flags_and_no_others(command):
    manual = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    uses = re.findall(rf"(?:shoal|\./run) {command} ([^`#\n]*)", manual)
    assert uses and set(re.findall(r"--[\w-]+", " ".join(uses))) - {"--help"} <= flags_of(command)
    assert not flags_of(command) - set(re.findall(r"--[\w-]+", manual.replace("_", "-")))
