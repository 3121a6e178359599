"""The benchmark's own instruments. The peers are too large to install here."""

import sys
from xml.etree import ElementTree

import pytest
import torch
import transformers
from tiny_models import read_weights, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from bench import goals, limits, processes, report
from bench.generation import Reply
from bench.processes import BenchError, Command
from bench.report import Row, Table
from bench.scoreboard import BEGIN, CHART, END, Scoreboard
from bench.workloads import generate
from bench.workloads.train import Side, disagreements

MIB = 2**20


def python(source):
    return Command([sys.executable, "-c", source])


def test_memory_is_the_largest_ranks_with_shared_pages_and_without_files(tmp_path):
    (tmp_path / "weights").write_bytes(b"x" * 64 * MIB)
    finished = processes.run(
        python(f"""
import mmap, os, time
if os.fork() == 0:
    private, shared = b"x" * 64 * {MIB}, mmap.mmap(-1, 64 * {MIB})
    shared.write(private)
    with open({str(tmp_path / "weights")!r}) as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    mapped.find(b"y")
    time.sleep(1)
else:
    smaller = b"x" * 64 * {MIB}
    os.wait()
""")
    )
    assert 128 * MIB < finished.peak_memory_bytes < 160 * MIB


def test_a_failing_rank_ends_the_others_and_is_quoted(tmp_path):
    link = tmp_path / "waiter"
    waiter = python(f"import os, signal; os.symlink(f'/proc/{{os.getpid()}}', {str(link)!r}); signal.pause()")
    failure = python(f"import os\nwhile not os.path.exists({str(link)!r}): pass\nexit('out of ' + 'luck')")
    with pytest.raises(BenchError, match="out of luck"):
        processes.run(waiter, failure)
    assert link.is_symlink() and not link.exists()


def test_ratios_are_to_the_best_peer_in_each_column():
    rows = [
        Row("ours", [1.0, 9.0, 2.0], 50 * MIB, is_peer=False),
        Row("fast", [3.0], 400 * MIB, is_peer=True),
        Row("small", [8.0], 200 * MIB, is_peer=True),
    ]
    text = report.markdown(Table("title", rows, tokens_per_step=100))
    assert "| ours | 2.00 | 1.00 to 9.00 | 50.0 | 50 | 1.50x | 0.25x |" in text


def test_a_row_is_compared_with_its_own_baseline():
    rows = [
        Row("ours, small", [1.0], 5 * MIB, False, baseline="theirs, small", memory_limit_bytes=7 * MIB),
        Row("theirs, small", [2.0], 6 * MIB, False, baseline="theirs, small"),
        Row("ours, large", [4.0], 8 * MIB, False, baseline="theirs, large", memory_limit_bytes=9 * MIB),
        Row("theirs, large", [5.0], 9 * MIB, False, baseline="theirs, large"),
    ]
    text = report.markdown(Table("title", rows))
    assert "| ours, small | 1.00 | 1.00 to 1.00 | 5 | 7 | 2.00x |" in text
    assert "| ours, large | 4.00 | 4.00 to 4.00 | 8 | 9 | 1.25x |" in text


def test_a_side_may_sit_out_a_round():
    first = Table("title", [Row("slow", [9.0], 5, True), Row("ours", [1.0], 5, False)])
    rows = report.pooled([first, Table("title", [Row("ours", [2.0], 5, False)])]).rows
    assert [row.seconds for row in rows] == [[9.0], [1.0, 2.0]]


@pytest.mark.parametrize(
    ("reply", "agrees"),
    [
        (Reply([1, 2, 3], [-1.01, -2.01, -3.01]), True),
        (Reply([1, 2, 3], [-1.0, -2.1, -3.1]), False),
        (Reply([7, 8, 9], [-1.01, -5.0, -5.0]), True),  # A near-tie, after which the contexts differ.
        (Reply([7, 2, 3], [-1.5, -2.0, -3.0]), False),
    ],
)
def test_generating_sides_must_agree_until_their_tokens_part(reply, agrees):
    replies = {"ours": Reply([1, 2, 3], [-1.0, -2.0, -3.0]), "theirs": reply}
    results = {side: generate.Result(1.0, [reply], 1) for side, reply in replies.items()}
    assert (not list(generate.disagreements(results))) == agrees


def test_rounds_are_pooled_side_by_side():
    first = Table("title", [Row("ours", [1.0], 5, False), Row("theirs", [3.0], 9, True)])
    second = Table("title", [Row("ours", [2.0], 7, False), Row("theirs", [4.0], 8, True)], faults=["odd"])
    rows = [Row("ours", [1.0, 2.0], 7, False), Row("theirs", [3.0, 4.0], 9, True)]
    assert report.pooled([first, second]) == Table("title", rows, faults=["odd"])


@pytest.mark.parametrize(
    ("losses", "bf16", "agrees"),
    [
        ([3.0, 2.001], False, True),
        ([3.0, 2.01], False, False),
        ([3.0, 2.1], True, True),
        ([3.01, 2.0], True, False),
    ],
)
def test_losses_must_agree_as_far_as_their_precision_allows(losses, bf16, agrees):
    rows = {
        Side("ours", "shoal", bf16=bf16): Row("ours", [1.0], 1, is_peer=False, losses=losses),
        Side("theirs", "fsdp2"): Row("theirs", [1.0], 1, is_peer=True, losses=[3.0, 2.0]),
    }
    assert (not disagreements(rows)) == agrees


def test_the_limit_counts_what_transformers_computes():
    folder = tiny_model("llama_tied")
    shape, ids = limits.Shape.of(folder), torch.zeros(1, 11, dtype=torch.long)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(ids).logits.sum().backward()
    masked_half = 3 * shape.attention_operations(11)
    assert shape.training_operations(11) + masked_half == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert shape.weights == sum(one.numel() for one in read_weights(folder).values() if one.ndim == 2)


def test_a_score_is_against_the_fastest_peer_that_its_goal_admits():
    rows = [
        Row("Shoal, fp32", [1.0, 2.0, 4.0], 5, False, least_seconds=1.5),
        Row("DeepSpeed, fp32", [8.0], 7, True),
        Row("torch FSDP2, bf16", [3.0], 9, True),
    ]
    scores = dict(goals.scores([Table("Training a model: stage 3", rows, 100)]))
    assert scores == {
        "Training in fp32": goals.Score("torch FSDP2, bf16", 2, 3, 100, 0.75, 3, 0.75, 5, 7),
        "Training in fp32, against fp32": goals.Score("DeepSpeed, fp32", 2, 8, 100, 2, 8, 0.75, 5, 7),
    }


def test_publishing_needs_every_score_of_one_machine_and_shows_the_misses(tmp_path):
    page, kept = tmp_path / "page.md", tmp_path / "scores.json"
    page.write_text(f"before {BEGIN} stale {END} after")
    score = goals.Score("theirs", 1.0, 2.2, None, 2.0, 2.4, 0.5, MIB, 2 * MIB)
    Scoreboard("ours", "its limits", {goal.name: score for goal in goals.GOALS}).write(kept)
    with pytest.raises(BenchError, match="no score for Training in bf16"):
        Scoreboard.read(kept, "another").publish(page)
    Scoreboard.read(kept, "ours").publish(page)
    text = page.read_text()
    assert text.startswith("before") and text.endswith("after") and "stale" not in text
    assert (
        "| Training in bf16 | 1 s | 2.2 s | theirs | 2.20x | 2.00 to 2.40 | 50% | 2.1x |  | 1 / 2 |" in text
    )
    assert "**2.5x, missed** | 57% |" in text and "**90%, missed**" in text
    assert {goal.name for goal in goals.GOALS} < {
        part.text for part in ElementTree.parse(tmp_path / CHART).iter()
    }
