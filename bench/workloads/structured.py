"""Decoding 16 sequences under a JSON schema, beside the same prompts without one."""

import json
import tempfile
from pathlib import Path

from bench.generation import WITHOUT_DRAFTS, generate
from bench.report import Row, Table
from bench.sides import Setup, model_folder
from bench.workloads.generate import MODELS

SEQUENCES, DECODES = 16, 128
FREE, CONSTRAINED = "Shoal, free", "Shoal, with a schema"
# The smallest model leaves the masks the largest share of a pass.
LABELS = ["SmolLM2-135M", "SmolLM2-1.7B"]

PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["captain", "engineer", "cook", "deckhand"]},
    "joined": {"type": "string", "format": "date"},
    "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "wage": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "note": {"type": "string"},
}
# No reply reaches the end of so long a list, so both sides decode the same number of tokens.
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON)},
    "minItems": 16,
}
PROMPTS = [
    f"List the crew of ship {number} in JSON, with {', '.join(PERSON)}." for number in range(SEQUENCES)
]


def measure(side: str, label: str, folder: Path) -> tuple[Row, int]:
    """Also returns how many tokens the timed passes decoded."""
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        schema = Path(scratch, "schema.json")
        schema.write_text(json.dumps(SCHEMA))
        # With this budget all prompts take one pass, and so every later pass has all the sequences.
        flags: list[object] = ["--chat", "--max-batch-tokens", 2048]
        if side == CONSTRAINED:
            flags += ["--json-schema", schema]
        generated = generate(folder, PROMPTS, DECODES + 1, *flags, *WITHOUT_DRAFTS)
    seconds = generated.stats["decode_seconds"] / DECODES
    row = Row(f"{side}, {label}", [seconds], generated.peak_memory_bytes, False, baseline=f"{FREE}, {label}")
    return row, int(generated.stats["decode_tokens"])


def run(setup: Setup) -> list[Table]:
    named = setup.named_model
    models = {named: named} if named else {label: MODELS[label] for label in LABELS}
    measured = [
        measure(side, label, model_folder(name))
        for label, name in models.items()
        for side in (FREE, CONSTRAINED)
        if setup.begin(f"{side}, {label}")
    ]
    faults = [
        f"'{row.side}' decoded {tokens} tokens, and not {SEQUENCES * DECODES}"
        for row, tokens in measured
        if tokens != SEQUENCES * DECODES
    ]
    return [Table("Structured output for 16 sequences", [row for row, _ in measured], SEQUENCES, faults)]
