"""MODEL BACKEND...: lm-evaluation-harness on tasks in local files, against its results from transformers."""

import json
import sys
from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from servers import NAME, serving

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Iceland": "Reykjavík", "Egypt": "Cairo"}
QUESTION = {"doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:", "num_fewshot": 1}
TASKS = {
    "choice": QUESTION
    | {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
    "generation": QUESTION
    | {
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{city}} is the capital of {{country}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder):
    folder.mkdir()
    rows = [{"country": c, "city": city, "index": at} for at, (c, city) in enumerate(CAPITALS.items())]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}}
    source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "fewshot_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    return TaskManager(include_path=str(folder), include_defaults=False)


def evaluate(backend, arguments, tasks, **options):
    """What the model gave for each row of each task."""
    run = lm_eval.simple_evaluate(
        backend, arguments, tasks, task_manager=manager, bootstrap_iters=0, device="cpu", **options
    )
    rows = {task: sorted(run["samples"][task], key=lambda row: row["doc_id"]) for task in tasks}
    return {task: [reply for row in rows[task] for reply in row["filtered_resps"]] for task in tasks}


def check_completions(server):
    expected = evaluate("hf", local, list(TASKS))
    served = {"model": NAME, "base_url": f"{server.url}/v1/completions", "tokenizer": model}
    for more in ({"batch_size": 4, "num_concurrent": 3}, {"tokenized_requests": False}):
        found = evaluate("local-completions", served | more, list(TASKS))
        (scores, are_greedy), wanted = (list(zip(*run["choice"], strict=True)) for run in (found, expected))
        assert scores == pytest.approx(wanted[0], abs=1e-3) and are_greedy == wanted[1] and any(are_greedy)
        assert found["perplexity"] == pytest.approx(expected["perplexity"], abs=1e-3)
        assert found["generation"] == expected["generation"] and "Paris" in found["generation"][0]


def check_chat(server):
    chat = {"tasks": ["generation"], "apply_chat_template": True}
    served = {"model": NAME, "base_url": f"{server.url}/v1/chat/completions", "num_concurrent": 3}
    found = evaluate("local-chat-completions", served, **chat)
    assert found == evaluate("hf", local, **chat) and "Paris" in found["generation"][0]


model, *backends = sys.argv[1:]
manager, local = write_tasks(Path.cwd() / "tasks"), {"pretrained": model, "dtype": "float32"}
with serving(model, "--dtype", "fp32") as started:
    for case in backends:
        {"local-completions": check_completions, "local-chat-completions": check_chat}[case](started)
        print("passed", case, flush=True)
