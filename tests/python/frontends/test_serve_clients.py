"""Unedited applications against `shoal serve` with real models. Each runs in a network with only loopback."""

import sys

import pytest
from conftest import ROOT, hub_model
from user_jobs import SCRIPTS, assert_ran, install_apart, run_job

pytestmark = pytest.mark.heavy

QUIET = ["DO_NOT_TRACK=1", "HF_HUB_DISABLE_TELEMETRY=1", "OTEL_SDK_DISABLED=true", "PYDANTIC_AI_NO_BANNER=1"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install_apart("requirements-clients.txt", tmp_path_factory.mktemp("clients"))


def run_cases(scratch, installed, script, model, cases):
    """The script starts the server itself, since that must be in its network."""
    words = ["env", *QUIET, sys.executable, SCRIPTS / script, hub_model(model), *cases]
    assert_ran(run_job(scratch, *words, packages=f"{installed}:{ROOT / 'tests' / 'python'}"), cases)


@pytest.mark.parametrize("route", ["chat", "responses"])
@pytest.mark.parametrize("client", ["openai", "pydantic_ai"])
def test_an_agent_calls_a_tool_and_gives_structured_output(tmp_path, installed, client, route):
    styles = {"openai": ["whole", "streamed"], "pydantic_ai": ["tool_output", "native_output", "streamed"]}
    cases = [f"{client}:{route}:{style}" for style in styles[client]]
    run_cases(tmp_path, installed, "agent_runs.py", "HuggingFaceTB/SmolLM3-3B", cases)


def test_lm_evaluation_harness_scores_the_server_as_it_scores_transformers(tmp_path, installed):
    cases = ["local-completions", "local-chat-completions"]
    run_cases(tmp_path, installed, "harness_runs.py", "HuggingFaceTB/SmolLM2-135M-Instruct", cases)
