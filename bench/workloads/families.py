"""Recent architectures on random weights: training beside transformers, and generation beside llama.cpp."""

import dataclasses

from bench import random_models
from bench.report import Table
from bench.sides import Setup
from bench.workloads import generate, train

SIDES = [
    train.Side("Shoal training in fp32", "shoal", stage=0),
    train.Side("Shoal training in bf16", "shoal", stage=0, bf16=True),
    train.Side("transformers training in fp32", "transformers", stage=0),
    train.Side("transformers training in bf16", "transformers", stage=0, bf16=True),
]


def training(setup: Setup, label: str) -> Table:
    rows = {
        side: train.measure(
            dataclasses.replace(setup, named_model=str(random_models.folder(label)), ranks=1), side
        )
        for side in SIDES
        if (setup.only or not side.on_request) and setup.begin(f"{side.name}, {label}")
    }
    title = f"Training {label}: 1 rank, one row of {train.ROW_TOKENS} tokens"
    return Table(title, list(rows.values()), train.ROW_TOKENS, train.disagreements(rows))


def run(setup: Setup) -> list[Table]:
    if setup.named_model:
        return []  # `train` and `generate` take other models.
    variants = [
        (label, str(random_models.folder(label)), weights)
        for label in random_models.CONFIGS
        for weights in ("fp16", "int4")
    ]
    return [*(training(setup, label) for label in random_models.CONFIGS), *generate.compare(setup, variants)]
