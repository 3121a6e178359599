"""python -m bench.loss_curves OUT.svg: Muon beside AdamW, pretraining one small model on the same rows."""

import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from bench import processes
from bench.sides import progress, shoal_program

STEPS = 300
ROW_BYTES = 128
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
}
RATES = {"AdamW": (1e-3, 3e-3, 1e-2), "Muon": (5e-3, 1.5e-2, 5e-2)}
COLOURS = {"AdamW": "#1f6fb2", "Muon": "#c8501e"}
LOWEST, HIGHEST = 1.0, 3.5

Curve = list[tuple[int, float]]


def write_inputs(folder: Path) -> None:
    """The bytes of the language reference that comes with Python. Every twentieth row is held out."""
    (folder / "config.json").write_text(json.dumps(MODEL))
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(paragraphs).encode()
    rows = [
        json.dumps({"input_ids": list(text[at : at + ROW_BYTES])}) for at in range(0, len(text), ROW_BYTES)
    ]
    (folder / "eval.jsonl").write_text("\n".join(rows[::20]))
    del rows[::20]
    (folder / "train.jsonl").write_text("\n".join(rows))


def train(folder: Path, rule: str, rate: float) -> Curve:
    rates = {"muon_lr": rate, "adam_lr": 3e-3} if rule == "Muon" else {"lr": rate}
    config = folder / "ds_config.json"
    config.write_text(json.dumps({"optimizer": {"type": rule, "params": rates | {"betas": [0.9, 0.95]}}}))
    words = [shoal_program("shoal"), "train", "--model", folder, "--random-init", "--config", config]
    words += ["--data", folder / "train.jsonl", "--eval-data", folder / "eval.jsonl", "--eval-every", "15"]
    words += ["--steps", str(STEPS), "--micro-batch", "8", "--schedule", "cosine", "--warmup-ratio", "0.05"]
    processes.run(processes.Command([*words, "--output", folder / "out", "--overwrite"]))
    lines = map(json.loads, (folder / "out" / "metrics.jsonl").read_text().splitlines())
    curve = [(line["step"], line["eval_loss"]) for line in lines if "eval_loss" in line]
    progress(f"{rule} at {rate}: {curve[-1][1]:.3f}")
    return curve


def draw(curves: dict[tuple[str, float], Curve]) -> str:
    """Each rule's best rate is drawn bold."""

    def x(step: float) -> float:
        return round(50 + 400 * step / STEPS, 1)

    def y(loss: float) -> float:
        return round(290 - 260 * (min(loss, HIGHEST) - LOWEST) / (HIGHEST - LOWEST), 1)

    parts = [
        '<rect width="640" height="330" fill="white"/>',
        '<text x="15" y="18">Held-out loss by step</text>',
    ]
    for loss in (half / 2 for half in range(int(2 * LOWEST), int(2 * HIGHEST) + 1)):
        parts.append(
            f'<path d="M50 {y(loss)}H450" stroke="#ddd"/><text x="15" y="{y(loss) + 4}">{loss}</text>'
        )
    for step in range(0, STEPS + 1, 50):
        parts.append(f'<text x="{x(step)}" y="312" text-anchor="middle">{step}</text>')
    for place, ((rule, rate), curve) in enumerate(curves.items()):
        best = curve[-1][1] == min(curves[rule, other][-1][1] for other in RATES[rule])
        colour, opacity = COLOURS[rule], 1 if best else 0.4
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in curve)
        label = f"{rule} at {rate}: {curve[-1][1]:.2f}"
        parts.append(f'<g opacity="{opacity}">')
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="465" y="{40 + 20 * place}" fill="{colour}">{label}</text></g>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" style="font:13px sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main(output: str) -> None:
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        write_inputs(Path(scratch))
        curves = {(rule, rate): train(Path(scratch), rule, rate) for rule in RATES for rate in RATES[rule]}
    Path(output).write_text(draw(curves))


if __name__ == "__main__":
    with processes.as_program():
        main(*sys.argv[1:])
