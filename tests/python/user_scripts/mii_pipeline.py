"""MODEL EXPECTED [serve]: EXPECTED is JSON that maps prompts to their responses of 9 tokens."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import mii
import pytest
import tokenizers
from comparing import report

MODEL, EXPECTED = sys.argv[1], json.loads(sys.argv[2])
GREEDY = {"max_new_tokens": 9, "do_sample": False, "ignore_eos": True}


def assert_expected(responses):
    assert [response.to_msg_dict() for response in responses] == list(EXPECTED.values())


def check_pipeline():
    pipe = mii.pipeline(MODEL)
    r = pipe("DeepSpeed is", max_new_tokens=128, do_sample=False)
    assert pipe.is_rank_0 == (os.environ.get("RANK", "0") == "0")
    if pipe.is_rank_0:
        assert str(r[0]) == r[0].generated_text != ""
    else:
        assert r == []
    pipe.destroy()

    pipe = mii.pipeline(MODEL, all_rank_output=True, dtype="fp32", max_length=40)
    with pytest.raises(ValueError, match="max_new_token"):
        pipe("a", max_new_token=3)
    with pytest.raises(ValueError, match="max_length"):
        pipe(["a", "far too long " * 40])  # The first has been added by then, and must not linger.
    assert_expected(pipe(list(EXPECTED), **GREEDY))
    (whole,) = pipe("DeepSpeed is", ignore_eos=True, return_full_text=True)
    assert (
        whole.generated_text.startswith("DeepSpeed is") and whole.prompt_length + whole.generated_length == 40
    )
    first, second = pipe(["a", "a"], seed=3, ignore_eos=True)
    assert first != second and pipe("a", seed=3, ignore_eos=True) == [first]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    (pair,) = pipe("a", json_schema=schema, max_length=400)
    assert [type(item) for item in json.loads(pair.generated_text)] == [bool, bool]
    with pytest.raises(ValueError, match="uniqueItems"):
        pipe("a", json_schema=schema | {"uniqueItems": True})

    rounded = mii.pipeline(MODEL, all_rank_output=True, dtype="fp32", quantize="int4")(
        list(EXPECTED), **GREEDY
    )
    assert list(map(str, rounded)) != [fields["generated_text"] for fields in EXPECTED.values()]

    drafting = mii.pipeline(MODEL, all_rank_output=True, dtype="fp32", speculate=MODEL)
    assert_expected(drafting(list(EXPECTED), **GREEDY))
    with pytest.raises(ValueError, match="cannot draft"):
        mii.pipeline(MODEL, speculate=f"{MODEL}/missing")

    with pytest.raises(mii.UnknownArgument, match="tensor_paralel"):
        mii.pipeline(MODEL, tensor_paralel=2)
    with pytest.raises(ValueError, match="shoal launch --num_gpus 5"):
        mii.pipeline(MODEL, tensor_parallel=5)
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        mii.pipeline(MODEL, tokenizer=".")
    report("pipeline")


def special_options():
    """Under these, the model says only its end token, which is left out."""
    end = tokenizers.Tokenizer.from_file(f"{MODEL}/tokenizer.json").token_to_id("</s>")
    Path("overrides.json").write_text(json.dumps({"sequence_bias": [[[end], 99.0]]}))
    return {"generation_config": Path("overrides.json"), "skip_special_tokens": True}


def assert_skips(generate):
    assert str(generate("a", **GREEDY)[0]) == ""
    assert str(generate("a", **GREEDY, skip_special_tokens=False)[0]) == "</s>" * 9


def status_of(path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 50050)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def check_deployment():
    with pytest.raises(ValueError, match="absent"):
        mii.serve("./absent")
    options = {"dtype": "fp32", "tensor_parallel": 2, "allowed_origins": ["http://localhost:3000"]}
    starter = f"import mii; mii.serve({MODEL!r}, **{options!r})"
    subprocess.run([sys.executable, "-c", starter], check=True)
    client = mii.client(MODEL)
    try:
        assert_expected(client(list(EXPECTED), **GREEDY))
        pieces = []
        client.generate("DeepSpeed is", streaming_fn=pieces.extend, **GREEDY)
        assert "".join(map(str, pieces)) == EXPECTED["DeepSpeed is"]["generated_text"]
        assert [piece.finish_reason for piece in pieces] == ["none"] * 9 + ["length"]
        with pytest.raises(ValueError, match="top_q"):
            client("a", top_q=1)
        with pytest.raises(ValueError, match="is running"):
            mii.serve(MODEL)
        assert status_of("/health", Origin="http://localhost:3000") == 200
        assert status_of("/health", Origin="http://shop.example.com") == 403
        assert status_of("/health", Host="shop.example.com") == status_of("/terminate") == 403
    finally:
        client.terminate_server()
    with pytest.raises(mii.DeploymentNotFoundError):
        mii.client(MODEL)
    assert_skips(mii.pipeline(MODEL, **special_options()))
    client = mii.serve(MODEL, enable_restful_api=True, restful_api_port=0, **special_options())
    try:
        assert_skips(client)
    finally:
        client.terminate_server()
    report("deployment")


check_pipeline()
if "serve" in sys.argv:
    check_deployment()
