"""The server's chat page, in Chromium."""

import contextlib
import json
import re
import shutil

import pytest
from browser import PHONE
from cluster import wait_until
from playwright.sync_api import expect
from servers import NAME, PATIENCE, message, response, serving
from test_serve import talking_model, tokenizer_of
from tiny_models import copy_with_config, tiny_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
expect.set_options(timeout=1000 * PATIENCE)

KEY = "herring"
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script> &amp; **so**\n  Ås'
TUNED = "<b>tuned</b>" + "-long" * 20
PIECES = ["<think>\n", "<i>Hm.</i>", "\n</think>\n\n", MARKUP, "<end>"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The base goes on for minutes. The adapter says the pieces in order, and ends."""
    scratch = tmp_path_factory.mktemp("page")
    short = talking_model(scratch / "short", pieces=PIECES)
    base = copy_with_config(short, scratch / "base", max_position_embeddings=200_000)
    adapter = shutil.copytree(tiny_adapter(short), scratch / "adapter")
    ids = [tokenizer_of(base).token_to_id(piece) for piece in PIECES]
    biases = [[ids[: index + 1], 100.0 * (index + 1)] for index in range(len(ids))]
    (adapter / "generation_config.json").write_text(
        json.dumps({"sequence_bias": biases, "eos_token_id": ids[-1]})
    )
    with serving(base, "--lora-modules", f"{TUNED}={adapter}", "--api-keys", KEY) as started:
        yield started


@contextlib.contextmanager
def unlocked(open_page, address, **options):
    with open_page(address, **options) as visit:
        visit.page.get_by_label("API key").fill(KEY)
        visit.page.keyboard.press("Enter")
        expect(visit.page.get_by_role("dialog")).to_be_hidden()
        yield visit


def ask(page, text):
    """Returns the bodies of the requests, once their replies have ended."""
    bodies = []
    page.on("request", listener := lambda request: bodies.append(request.post_data_json))
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".question").last).to_have_text(text)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.remove_listener("request", listener)
    return bodies


def limit_replies(page, tokens):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))


def test_two_replies_stand_side_by_side_and_stay_text(open_page, server):
    with unlocked(open_page, server.url) as visit:
        page = visit.page
        limit_replies(page, 12)
        page.get_by_label("System message").fill("Be brief.")
        first = ask(page, MARKUP)
        base, tuned = page.locator(".reply").all()
        assert [reply.locator("h3").text_content() for reply in (base, tuned)] == [NAME, TUNED]
        left, right = base.bounding_box(), tuned.bounding_box()
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

        said = server.ask(
            "/v1/chat/completions", first[0] | {"stream": False}, f"Authorization: Bearer {KEY}"
        )[1]
        assert base.locator(".content").text_content() == said["choices"][0]["message"]["content"]
        expect(base.locator(".figures")).to_have_text(re.compile(r"^12 tokens · .*first in .* cut off"))
        assert tuned.locator(".content").text_content() == MARKUP
        tuned.get_by_text("Reasoning").click()
        assert tuned.locator(".reasoning").inner_text() == "<i>Hm.</i>"
        expect(base.get_by_text("Reasoning")).to_be_hidden()
        assert page.locator("body :is(img, script, b, i)").count() == 0

        for body, reply in zip(ask(page, "Go on"), (base, tuned), strict=True):
            contents = [turn["content"] for turn in body["messages"]]
            assert contents == ["Be brief.", MARKUP, reply.locator(".content").text_content(), "Go on"]
        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Compare with").select_option("")
        assert [len(body["messages"]) for body in ask(page, "Again")] == [2]
        assert all(address.startswith(server.url + "/") for address in visit.requests)


def test_a_reply_streams_until_it_is_stopped(open_page, server):
    with unlocked(open_page, f"http://localhost:{server.port}", width=PHONE, scheme="dark") as visit:
        page = visit.page
        page.get_by_label("Message", exact=True).fill("Hello")
        page.get_by_role("button", name="Send").click()
        base, tuned = (page.locator(".reply").nth(side) for side in range(2))
        expect(tuned).to_have_attribute("aria-busy", "false")
        expect(base.locator(".figures")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
        expect(base).to_have_attribute("aria-busy", "true")
        page.get_by_role("button", name="Stop").click()
        expect(base.locator(".figures")).to_contain_text("stopped")
        assert wait_until(server.is_idle, PATIENCE)
        assert base.bounding_box()["x"] == tuned.bounding_box()["x"] and not visit.scrolls_sideways()
        composer = page.locator("#composer").bounding_box()
        assert 2 * composer["x"] + composer["width"] == PHONE
        assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")


def test_a_wrong_key_and_a_refusal_are_explained(open_page, server):
    with open_page(server.url) as visit:
        page = visit.page
        assert not any("/v1/" in address for address in visit.requests)
        for _ in range(3):  # A browser lets a page refuse only the first.
            page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_be_visible()
        for key, words in [("sprät", "only ASCII"), ("sprat", "does not accept this key")]:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("dialog")).to_contain_text(words)
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()

        page.reload()  # The tab remembers the key.
        page.get_by_label("Compare with").select_option("")
        limit_replies(page, 10**6)
        ask(page, "Hello")
        expect(page.locator(".reply .error")).to_contain_text("the maximum context length")
        assert [re.search(r"status of (\d+)", error)[1] for error in visit.errors] == ["401", "400"]
        visit.errors.clear()


def test_the_page_has_a_strict_policy_and_obeys_the_checks_of_hosts(server):
    with server.send(message("/")) as connection, response(connection) as reply:
        policy = reply.headers["Content-Security-Policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert NAME not in reply.read().decode()
    for header in ("Host: other.example", "Origin: http://other.example"):
        assert server.ask("/", None, header)[0] == 403
