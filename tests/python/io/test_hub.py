"""Weight files against the safetensors library, and downloads against a mock hub and huggingface_hub."""

import json
import os
import pty
import random
import shutil
import ssl
import subprocess
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import torch
from conftest import driver, preloading
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from mock_hub import NAME, Answer, MockHub, etag_of
from safetensors.torch import load_file, save_file

DRIVER = driver("hub_driver")
WEIGHTS = random.Random(0).randbytes(1_200_003)
METADATA = {
    "config.json": b"{}",
    "tokenizer.json": b"tokens",
    "merges.txt": b"",
    "additional_chat_templates/tool use.jinja": b"tools",
}
MODEL = METADATA | {"model.safetensors": WEIGHTS}
UNWANTED = {"README.md": b"hello", "pytorch_model.bin": b"pickle", "onnx/config.json": b"[]"}


@pytest.mark.parametrize(("max_bytes", "files"), [(10**9, 1), (5000, 3)])
def test_weights_survive_a_trip_from_and_to_the_safetensors_library(tmp_path, max_bytes, files):
    torch.manual_seed(0)
    tensors = {
        "a.scalar": torch.randn(()),
        "b.empty": torch.randn(0, 3),
        "c.half": torch.randn(37, 61).half(),
        'd."größe"': torch.randn(3, 5, 211).bfloat16(),
        "e.single": torch.randn(1023),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    first, second = tmp_path / "first", tmp_path / "second"
    for source, target in [(tmp_path, first), (first, second)]:
        target.mkdir()
        subprocess.run([DRIVER, "copy", source, target, str(max_bytes)], check=True)
    shards = {file.name: load_file(file) for file in second.glob("*.safetensors")}
    assert len(shards) == files
    copied = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    torch.testing.assert_close(copied, tensors, rtol=0, atol=0)
    if files > 1:
        assert json.loads((second / "model.safetensors.index.json").read_text()) == {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, shard in shards.items() for name in shard},
        }


class User:
    """Runs the driver in an empty home, with no variable of the real environment."""

    def __init__(self, home, hub):
        self.home = home
        self.wrapper = []
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.cache = home / ".cache/huggingface/hub"
        self.folder = self.cache / "models--owner--model"
        self.partial = self.folder / "blobs" / f"{etag_of(WEIGHTS)}.incomplete"

    def start(self, model=NAME, needs="weights", stderr=subprocess.PIPE, **env):
        command = [*self.wrapper, DRIVER, "resolve", model, needs]
        return subprocess.Popen(
            command, env=self.env | env, cwd=self.home, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def finish(self, process, code=0):
        try:
            output, self.errors = process.communicate(timeout=60)
        finally:
            process.kill()
        assert process.returncode == code, self.errors
        return Path(output)

    def resolve(self, *args, **env):
        return self.finish(self.start(*args, **env))

    def refusal(self, *args, code=2, **env):
        self.finish(self.start(*args, **env), code)
        return self.errors

    def parts(self):
        return list(self.cache.glob("**/*.incomplete"))

    def let_time_pass(self):
        for lock in self.cache.glob(".locks/*/*"):
            os.utime(lock, (0, 0))


@pytest.fixture
def hub():
    hub = MockHub()
    hub.push(MODEL | UNWANTED)
    yield hub
    hub.close()


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def on_cdn(change):
    return lambda request, answer: change(request, answer) if request.server == "cdn" else None


def test_only_what_is_needed_is_fetched_and_only_once(hub, user):
    assert contents(user.resolve(NAME, "metadata")) == METADATA
    assert contents(user.resolve()) == MODEL
    assert "model.safetensors: 100% of 1.1 MiB" in user.errors
    hub.seen.clear()
    assert user.resolve() == user.folder / "snapshots" / hub.revisions["main"]
    assert (len(hub.seen), user.errors) == (1, "")


def test_pickled_weights_are_fetched_where_there_are_no_safetensors(hub, user):
    index = json.dumps({"weight_map": {"a": "1.bin", "b": "2.bin"}}).encode()
    revisions = {
        "single": METADATA | {"pytorch_model.bin": b"pickle", "preprocessor_config.json": b"images"},
        "sharded": METADATA | {"pytorch_model.bin.index.json": index, "1.bin": b"1", "2.bin": b"2"},
        "lora": {"adapter_config.json": b"{}", "adapter_model.bin": b"lora"},
    }
    for revision, files in revisions.items():
        hub.push(files | {"training_args.bin": b"", "tf_model.h5": b""}, revision)
        assert contents(user.resolve(f"{NAME}@{revision}")) == files
        assert contents(user.resolve(f"{NAME}@{revision}", HF_HUB_OFFLINE="1")) == files


def test_shards_and_adapters(hub, user):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    sharded = METADATA | {"model.safetensors.index.json": index, "1.safetensors": b"1", "2.safetensors": b"2"}
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
    for revision, files in [("lora", adapter), ("refs/pr/1", sharded)]:
        hub.push(files | {"consolidated.safetensors": b"again"}, revision)
        snapshot = user.resolve(f"{NAME}@{revision}")
        assert contents(snapshot) == files
        assert user.resolve(f"{NAME}@{revision}", HF_HUB_OFFLINE="1") == snapshot
    (user.folder / "blobs" / etag_of(b"2")).unlink()
    assert "incomplete" in user.refusal(f"{NAME}@refs/pr/1", HF_HUB_OFFLINE="1")
    assert contents(user.resolve(f"{NAME}@{snapshot.name}")) == sharded


def test_the_cache_is_the_one_that_huggingface_hub_makes(hub, user, tmp_path):
    def layout(cache):
        kept = [
            file for part in ("blobs", "refs", "snapshots") for file in cache.glob(f"models--*/{part}/**/*")
        ]
        return {
            file.relative_to(cache): file.readlink() if file.is_symlink() else file.read_bytes()
            for file in kept
            if file.is_file()
        }

    snapshot = user.resolve()
    assert Path(snapshot_download(NAME, cache_dir=user.cache, local_files_only=True)) == snapshot
    assert scan_cache_dir(user.cache).warnings == []
    theirs = tmp_path / "theirs"
    for file in MODEL:
        hf_hub_download(NAME, file, cache_dir=theirs, endpoint=hub.url, token=False)
    assert layout(user.cache) == layout(theirs)
    assert (user.cache / ".locks" / user.folder.name / f"{etag_of(WEIGHTS)}.lock").exists()
    hub.seen.clear()
    assert contents(user.resolve(HF_HUB_CACHE=str(theirs))) == MODEL
    assert len(hub.seen) == 1


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "./c/"}, "c"),
    ],
)
def test_variables_place_the_cache(user, env, cache):
    snapshot = user.home / user.resolve(**env)
    assert snapshot.parents[2] == user.home / cache
    assert contents(snapshot) == MODEL


def test_a_new_commit_reuses_unchanged_files(hub, user):
    old = user.resolve()
    commit = hub.push(MODEL | {"config.json": b"{ }"})
    user.let_time_pass()
    assert user.resolve().name == commit
    assert len(hub.downloads()) == 1
    assert user.resolve(HF_HUB_OFFLINE="1").name == commit
    assert user.resolve(f"{NAME}@{old.name}") == old


def test_dropped_connections_resume_as_long_as_bytes_arrive(hub, user):
    hub.tamper = on_cdn(lambda _, answer: setattr(answer, "cut_at", 200_000))
    assert contents(user.resolve()) == MODEL
    assert [request.first_byte for request in hub.downloads()] == list(range(0, len(WEIGHTS), 200_000))


def test_a_killed_download_is_resumed_by_the_next_run(hub, user):
    hub.tamper = on_cdn(lambda _, answer: Answer(200, {}, answer.body, cut_at=1000, stall=True))
    process = user.start()
    while process.poll() is None and [part.stat().st_size for part in user.parts()] != [1000]:
        time.sleep(0.01)
    process.kill()
    user.finish(process, -9)
    assert "incomplete" in user.refusal(HF_HUB_OFFLINE="1")
    hub.tamper = lambda *_: None
    assert contents(user.resolve()) == MODEL
    assert hub.downloads()[-1].first_byte == 1000
    assert user.parts() == []


@pytest.mark.parametrize(
    "fault",
    [
        Answer(503, {}, b"busy"),
        Answer(200, {}, WEIGHTS),
        Answer(200, {}, b"a sign-in page"),
        Answer(200, {"Content-Length": None}, WEIGHTS[:5000]),
        Answer(200, {"Content-Length": None}, b"longer" + WEIGHTS),
        Answer(206, {"Content-Range": f"bytes 0-99/{len(WEIGHTS)}"}, WEIGHTS[:100]),
        Answer(200, {}, WEIGHTS, cut_at=0, stall=True),
    ],
    ids=["busy", "ignores-range", "other-file", "short", "long", "other-range", "stalls"],
)
def test_one_bad_answer_to_a_resumed_download_does_no_harm(hub, user, fault):
    user.partial.parent.mkdir(parents=True)
    user.partial.write_bytes(WEIGHTS[:777])
    hub.tamper = on_cdn(lambda *_: fault if len(hub.downloads()) == 1 else None)
    assert contents(user.resolve(HF_HUB_DOWNLOAD_TIMEOUT="1")) == MODEL


def test_retries_end_and_leave_the_older_snapshot_in_use(hub, user):
    old = user.resolve()
    hub.push(MODEL | {"model.safetensors": b"newer"})
    user.let_time_pass()
    hub.seen.clear()
    hub.tamper = on_cdn(lambda *_: Answer(500, {}))
    assert "HTTP status 500" in user.refusal(code=1)
    assert len(hub.downloads()) == 5
    assert user.resolve(HF_HUB_OFFLINE="1") == old


def test_racing_ranks_share_one_download_and_one_snapshot_while_the_branch_moves(hub, user):
    commits = [hub.push(MODEL | {"config.json": b"{}" + b" " * rank}) for rank in range(4)]
    listed, described = threading.Barrier(4, timeout=30), threading.Barrier(4, timeout=30)

    def tamper(request, answer):
        if request.path.endswith("/revision/main"):
            answer.body = answer.body.replace(hub.revisions["main"].encode(), commits[listed.wait()].encode())
        if request.method == "HEAD" and request.path.endswith(".safetensors"):
            described.wait()

    hub.tamper = tamper
    snapshots = {user.finish(process) for process in [user.start() for _ in range(4)]}
    assert [contents(snapshot) for snapshot in snapshots] == [hub.commits[min(snapshots).name]]
    assert len(hub.downloads()) == 1


def test_offline_mode_sends_nothing(hub, user):
    assert "unset HF_HUB_OFFLINE" in user.refusal(HF_HUB_OFFLINE="true")
    assert hub.seen == []
    snapshot = user.resolve(NAME, "metadata", HF_HUB_OFFLINE="0")
    hub.seen.clear()
    assert user.resolve(NAME, "metadata", HF_HUB_OFFLINE="1") == snapshot
    assert "incomplete" in user.refusal(HF_HUB_OFFLINE="1")
    assert hub.seen == []


@pytest.mark.parametrize(
    "answer", [Answer(502, {}), Answer(200, {}, b"<html>"), Answer(200, {}, b"{}", cut_at=1)]
)
def test_the_cache_stands_in_for_an_unreachable_hub(hub, user, answer):
    snapshot = user.resolve()
    hub.tamper = lambda *_: answer
    assert user.resolve() == snapshot
    assert "using the cached owner/model" in user.errors


@pytest.mark.parametrize(("env", "token"), [({}, "from_file"), ({"HF_TOKEN": "from_env"}, "from_env")])
def test_the_token_goes_to_the_hub_alone(hub, user, env, token):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_text("from_file\r\n")
    user.resolve(**env)
    assert {(request.server, request.token) for request in hub.seen} == {
        ("hub", f"Bearer {token}"),
        ("cdn", None),
    }


def test_a_stale_token_blocks_neither_a_public_model_nor_a_cached_one(hub, user):
    hub.tamper = lambda request, _: Answer(401, {}) if request.token else None
    snapshot = user.resolve(HF_TOKEN="stale")
    assert contents(snapshot) == MODEL
    assert user.errors.count("the token in HF_TOKEN, which has expired") == 1
    for denial in (Answer(401, {}), Answer(403, {"X-Error-Code": "GatedRepo"})):
        hub.tamper = lambda *_, denial=denial: denial
        assert user.resolve(HF_TOKEN="stale") == snapshot
        assert "using the cached" in user.errors
        assert "expired" in user.refusal(HF_TOKEN="stale", HF_HUB_CACHE="empty")


def test_a_gated_model_stays_usable_when_its_branch_moves(hub, user):
    snapshot = user.resolve()
    hub.push(MODEL | {"config.json": b"{ }"})
    user.let_time_pass()
    hub.tamper = lambda request, _: (
        None if "/api/" in request.path else Answer(401, {"X-Error-Code": "GatedRepo"})
    )
    assert user.resolve() == snapshot


def test_the_token_can_be_withheld(hub, user):
    withheld = {"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    user.resolve(**withheld)
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in user.refusal("owner/private", **withheld)
    assert {request.token for request in hub.seen} == {None}


def test_a_rate_limit_is_waited_out_as_the_reply_asks(hub, user):
    limits = {
        "/revision/main": {"RateLimit": '"api";r=0;t=1, "pages";r=5;t=200'},
        "/tokenizer.json": {"Retry-After": "1"},
        "/model.safetensors": {"Retry-After": formatdate(0, usegmt=True)},
    }
    first_asked = {}

    def tamper(request, _):
        for ending, headers in limits.items():
            now = time.monotonic()
            if request.path.endswith(ending) and now < first_asked.setdefault(ending, now) + 1:
                return Answer(429, headers)

    hub.tamper = tamper
    assert contents(user.resolve()) == MODEL
    assert user.errors.count("rate limit") == 3
    for headers in ({"Retry-After": "9000"}, {"RateLimit": '"api";r=0;t=9000'}):
        hub.tamper = lambda *_, headers=headers: Answer(429, headers)
        assert "a pause of 9000 s; run again later" in user.refusal(code=1, HF_HUB_CACHE="empty")
        assert contents(user.resolve()) == MODEL


def fill_with_huggingface_hub(hub, user, files):
    for file in files:
        hf_hub_download(NAME, file, cache_dir=user.cache, endpoint=hub.url, token=False)


def test_a_commit_is_listed_only_until_the_cache_is_known_to_have_all_of_it(hub, user):
    commit = hub.revisions["main"]
    fill_with_huggingface_hub(hub, user, ["config.json", "model.safetensors"])
    assert contents(user.resolve(f"{NAME}@{commit}")) == MODEL
    hub.seen.clear()
    assert contents(user.resolve(f"{NAME}@{commit}")) == MODEL
    assert hub.seen == []


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_bytes_with_another_hash_never_enter_the_cache(hub, user, file):
    def spoil(request, answer):
        if request.path.endswith(file):
            answer.body = answer.body[::-1]

    hub.tamper = spoil
    assert f"{file} arrived 3 times with another hash" in user.refusal(code=1)
    assert user.parts() == []
    hub.tamper = lambda *_: None
    user.partial.write_bytes(b"not the start of the weights")
    assert contents(user.resolve()) == MODEL
    assert user.parts() == []


@pytest.fixture(scope="module")
def odd_mount(tmp_path_factory):
    """The variables that make the driver's file system act as tests/python/odd_mount.c describes."""
    return preloading("odd_mount", tmp_path_factory.mktemp("mount")) | {
        "ASAN_OPTIONS": "verify_asan_link_order=0"
    }


@pytest.mark.parametrize("links", [{}, {"NO_LINKS": "1"}], ids=["links", "no-links"])
def test_processes_that_all_get_the_lock_do_not_spoil_each_others_files(hub, user, odd_mount, links):
    together = threading.Barrier(3, timeout=30)

    def tamper(request, answer):
        if request.first_byte == 0 and len(hub.downloads()) <= 3:
            together.wait()
        answer.cut_at = 700_000

    hub.tamper = on_cdn(tamper)
    for process in [user.start(FLOCK="granted", **odd_mount, **links) for _ in range(3)]:
        assert contents(user.finish(process)) == MODEL
    assert user.parts() == []


def test_a_mount_without_links_or_flock_still_gets_one_download(hub, user, odd_mount):
    hub.tamper = on_cdn(lambda *_: time.sleep(0.3))
    for process in [user.start(FLOCK="missing", NO_LINKS="1", **odd_mount) for _ in range(3)]:
        snapshot = user.finish(process)
        assert contents(snapshot) == MODEL
    assert len(hub.downloads()) == 1
    assert list(user.cache.glob("**/*.soft")) + user.parts() + list(user.folder.glob("blobs/*")) == []
    assert Path(snapshot_download(NAME, cache_dir=user.cache, local_files_only=True)) == snapshot


def test_the_marker_of_a_killed_process_is_taken_over(user, odd_mount):
    marker = user.cache / ".locks" / user.folder.name / f"{etag_of(WEIGHTS)}.lock.soft"
    marker.parent.mkdir(parents=True)
    marker.touch()
    assert contents(user.resolve(FLOCK="missing", **odd_mount)) == MODEL
    assert not marker.exists()


def test_a_read_only_cache_that_transformers_filled_serves_online(hub, user):
    unshare = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("mount namespaces cannot be made here")
    filled = {file: data for file, data in MODEL.items() if file != "merges.txt"}
    fill_with_huggingface_hub(hub, user, filled)
    user.wrapper = [*unshare, "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', user.cache]
    user.env["PATH"] = os.environ["PATH"]
    assert contents(user.resolve()) == filled
    hub.push(MODEL | {"config.json": b"{ }"})
    assert contents(user.resolve()) == filled
    assert "is read-only and cannot take the newer commit" in user.errors
    hub.push(MODEL, "other")
    assert "read-only; set HF_HOME" in user.refusal(f"{NAME}@other")


def test_refusals_give_the_remedy(hub, user):
    assert "check the spelling" in user.refusal("owner/modle")
    assert "has no revision v2" in user.refusal(f"{NAME}@v2")
    hub.push({"config.json": b"{}", "tf_model.h5": b""}, "old")
    assert "save_pretrained" in user.refusal(f"{NAME}@old")
    hub.push({"README.md": b""}, "empty")
    assert "has no config.json" in user.refusal(f"{NAME}@empty")
    hub.tamper = lambda request, _: (
        Answer(403, {"X-Error-Code": "GatedRepo"}) if request.method == "HEAD" else None
    )
    assert f"accept its terms at {hub.url}/{NAME}, and set HF_TOKEN" in user.refusal()
    assert "check that the token" in user.refusal(HF_TOKEN="secret")
    assert "secret" not in user.errors
    assert "one token" in user.refusal(HF_TOKEN="secret\nHost: other")
    assert "secret" not in user.errors
    assert "HF_ENDPOINT" in user.refusal(HF_ENDPOINT="127.0.0.1")
    assert "HF_HUB_DOWNLOAD_TIMEOUT" in user.refusal(HF_HUB_DOWNLOAD_TIMEOUT="soon")


def test_paths_never_reach_the_hub(hub, user):
    (user.home / "out").mkdir()
    (user.home / "out/config.json").touch()
    assert user.resolve("out") == Path("out")
    assert "is a file" in user.refusal("out/config.json")
    assert "write out/step-5@main" in user.refusal("out/step-5")
    for path in ["", "./model", "../model", "~/model", "model/", "a/b/c", "a--b", f"{NAME}@", f"{NAME}@../x"]:
        assert "cannot open the folder" in user.refusal(path)
    assert hub.seen == []
    (user.home / "owner").mkdir()
    assert contents(user.resolve(f"{NAME}@main")) == MODEL


@pytest.mark.parametrize("place", ["commit", "file", "etag", "shard", "redirect"])
def test_no_reply_leads_outside_the_cache(hub, user, place):
    outside = "../" * 6 + "outside"
    user.resolve()
    user.let_time_pass()
    index = json.dumps({"weight_map": {"a": outside}}).encode()
    extra = {
        "file": {f"additional_chat_templates/{outside}.jinja": b"x"},
        "shard": {"model.safetensors.index.json": index, outside: b"x"},
    }
    commit = hub.push(METADATA | extra.get(place, {"model.safetensors": b"new"}))

    def tamper(request, answer):
        if place == "commit":
            answer.body = answer.body.replace(commit.encode(), outside.encode())
        elif place == "shard" and "/api/" in request.path:
            answer.body = answer.body.replace(outside.encode(), b"unlisted")
        elif place == "etag" and answer.status == 302:
            answer.headers["X-Linked-Etag"] = outside
        elif place == "redirect" and answer.status == 302:
            answer.headers["Location"] = (user.folder / "refs/main").as_uri()

    hub.tamper = tamper
    code, message = {
        "commit": (0, "no valid commit"),
        "file": (0, "a file outside the model"),
        "etag": (1, "no valid ETag"),
        "shard": (2, "not the name of a file in its folder"),
        "redirect": (1, "not https"),
    }[place]
    assert message in user.refusal(code=code)
    assert list(user.home.rglob("outside*")) == []


def test_a_download_too_large_for_the_disk_does_not_start(hub, user):
    hub.tamper = lambda _, answer: answer.headers.update(
        {"X-Linked-Size": 2**60} if answer.status == 302 else {}
    )
    assert "free; set HF_HOME" in user.refusal()
    assert hub.downloads() == []


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_proxies_are_used(hub, user, variable):
    # The CDN's port cannot answer these requests, so they succeed only through the "proxy".
    assert contents(user.resolve(NAME, "metadata", HF_ENDPOINT=hub.cdn, **{variable: hub.url})) == METADATA
    assert contents(user.resolve(NO_PROXY="127.0.0.1", **{variable: hub.cdn})) == MODEL


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_certificates_are_checked_against_the_named_bundle(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = MockHub(tls)
    try:
        hub.push(MODEL)
        user = User(tmp_path, hub)
        for variable in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]:
            assert contents(user.resolve(**{variable: str(certificate)})) == MODEL
            assert "using the cached" not in user.errors
        user.resolve()
        assert "SSL_CERT_FILE names the certificates" in user.errors
    finally:
        hub.close()


def test_a_terminal_gets_a_bar(user):
    screen, terminal = pty.openpty()
    user.resolve(stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as output:
        assert "\rmodel.safetensors [################] 100%" in output.read(4096).decode()
