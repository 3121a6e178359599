"""The speeds that Shoal aims for, and where a run's tables leave each of them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.report import Table


@dataclass(frozen=True)
class Goal:
    name: str
    table: str  # A pattern for the start of its title.
    side: str
    peers: str  # A pattern for their names. The fastest counts.
    speed: float | None = None  # Against that peer.
    share: float | None = None  # Or of the machine's limit.
    on_request: bool = False  # Its peer may run only when --only names it.
    memory_bytes: int | None = None  # The most that Shoal's largest rank may take.


def generation(label: str, weights: str, *speeds: float) -> list[Goal]:
    ending = f", {label}" if weights == "fp16" else f" {weights}, {label}"
    cases = {"prompt": "A prompt", "1 sequence": "Decoding one", "16 sequences": "Decoding 16"}
    return [
        Goal(f"{label}, {weights}: {case}", title, f"Shoal{ending}", re.escape(f"llama.cpp{ending}"), speed)
        for (case, title), speed in zip(cases.items(), speeds, strict=True)
    ]


def recent_family(label: str) -> list[Goal]:
    table = re.escape(f"Training {label}")
    return [
        Goal(f"{label}: training in bf16", table, "Shoal training in bf16", "transformers.*", 1.5),
        Goal(f"{label}: training in fp32", table, "Shoal training in fp32", "transformers.*fp32", 1.5),
        *generation(label, "fp16", 1.2, 1.2, 1.2),
        *generation(label, "int4", 1.2, 1.2, 1.2),
    ]


STAGE_3, ANY_PEER, FP32_PEER = "Training .*: stage 3", "(DeepSpeed|torch).*", "(DeepSpeed|torch).*fp32"
QLORA_MEMORY_BYTES = 2_200_000_000
GOALS = [
    Goal("Training in bf16", STAGE_3, "Shoal, bf16", ANY_PEER, 2.1),
    Goal("Training in fp32", STAGE_3, "Shoal, fp32", ANY_PEER, 2.1),
    Goal("Training in fp32, against fp32", STAGE_3, "Shoal, fp32", FP32_PEER),
    Goal("Training in fp32 at stage 2", "Training .*: stage 2", "Shoal, fp32, stage 2", ANY_PEER),
    Goal("From Python in bf16", STAGE_3, "Shoal from Python, bf16", ANY_PEER),
    Goal(
        "From Python in bf16, against bf16",
        STAGE_3,
        "Shoal from Python, bf16",
        "DeepSpeed, bf16",
        12,
        on_request=True,
    ),
    Goal("From Python in fp32, against fp32", STAGE_3, "Shoal from Python, fp32", FP32_PEER, 1.4),
    Goal("Conversations of uneven lengths", "Fine-tuning .* conversations", "Shoal, bf16", "TRL.*", 2.4),
    Goal("QLoRA, against 16-bit LoRA", "QLoRA", "Shoal QLoRA, int4", "Shoal LoRA, bf16", 0.9),
    Goal("QLoRA", "QLoRA", "Shoal QLoRA, int4", "PEFT.*", 2, memory_bytes=QLORA_MEMORY_BYTES),
    Goal("GRPO", "GRPO on", "Shoal, bf16", "TRL.*", 4),
    Goal("DPO", "DPO of", "Shoal, bf16", "TRL.*", 3),
    *(
        Goal(f"Tokenizing {kind}", f"Tokenizing {kind}", "Shoal", "datasets.*", 2)
        for kind in ("text", "conversations")
    ),
    Goal("AdamW step", "AdamW", "Shoal AdamW", ANY_PEER, share=0.9),
    Goal("Muon step", "Muon", "Shoal Muon", ANY_PEER, 2.5),
    *(
        Goal(f"All-reduce of {size}", f"All-reduce of {size}", "Shoal", "(?!Shoal).*", 2)
        for size in ("4 KiB", "1 MiB", "64 MiB")
    ),
    *generation("SmolLM2-135M", "fp16", 1.7, 1.25, 2.0),
    *generation("SmolLM2-1.7B", "fp16", 1.7, 1.15, 1.9),
    *generation("SmolLM2-1.7B", "int4", 1.8, 1.3, 1.9),
    *generation("Granite 1B-A400M", "fp16", 2.5, 1.35, 2.6),
    *generation("Granite 1B-A400M", "int8", 4.0, 1.5, 3.0),
    *generation("Granite 1B-A400M", "int4", 2.6, 1.5, 2.6),
    *recent_family("Qwen3.5-0.8B"),
    *recent_family("Gemma-3-270M"),
    Goal(
        "16 sequences under a schema, against free",
        "Structured output",
        "Shoal, with a schema, SmolLM2-135M",
        "Shoal, free, SmolLM2-135M",
        0.95,
    ),
    Goal("Serving 16 clients", "16 clients", "Shoal", "llama-server.*", 2.5),
    *(
        Goal(f"8 adapters, {base}", f"Adapters over {base}", "Shoal, 8 adapters", "Shoal, the base", 0.85)
        for base in ("16 bits", "int8")
    ),
    Goal("Speculation: editing", "Editing", "Shoal, ngram", "Shoal, off", 2),
    Goal("Speculation: extraction", "Extraction", "Shoal, ngram", "Shoal, off", 2),
    Goal("Speculation: chat with a draft model", "Chat, greedy", "Shoal, draft model", "Shoal, off", 1.4),
    Goal("Speculation: drafts that fail", "Drafts that fail", "Shoal, ngram", "Shoal, off", 0.97),
    Goal("Speculation: a full batch", "A full batch", "Shoal, ngram", "Shoal, off", 0.97),
]


@dataclass(frozen=True)
class Score:
    peer: str
    seconds: float  # The medians of a step.
    peer_seconds: float
    tokens_per_step: int | None
    slowest: float  # The ratio, with Shoal's slowest and fastest steps in place of its median.
    fastest: float
    share: float | None
    memory_bytes: int
    smallest_peer_bytes: int

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds

    def share_at(self, goal: Goal) -> float | None:
        """Of the limit, that reaching the goal would take."""
        return self.share * goal.speed / self.speed if self.share and goal.speed else None

    def meets(self, goal: Goal) -> bool:
        fits = goal.memory_bytes is None or self.memory_bytes <= goal.memory_bytes
        return fits and self.speed >= (goal.speed or 0) and (self.share or 0) >= (goal.share or 0)


def scores(tables: Sequence[Table]) -> Iterator[tuple[str, Score]]:
    """For each goal of which a table has both sides."""
    for goal in GOALS:
        for table in (table for table in tables if re.match(goal.table, table.title)):
            ours = next((row for row in table.rows if row.side == goal.side), None)
            peers = [row for row in table.rows if re.fullmatch(goal.peers, row.side)]
            if ours is None or not peers:
                continue
            best = min(peers, key=lambda row: row.median)
            yield (
                goal.name,
                Score(
                    peer=best.side,
                    seconds=ours.median,
                    peer_seconds=best.median,
                    tokens_per_step=table.tokens_per_step,
                    slowest=best.median / max(ours.seconds),
                    fastest=best.median / min(ours.seconds),
                    share=ours.share,
                    memory_bytes=ours.peak_memory_bytes,
                    smallest_peer_bytes=min(row.peak_memory_bytes for row in peers),
                ),
            )
