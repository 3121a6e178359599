"""Generates with Shoal, and then asks the oracle about every token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer

from bench.generation import Generated, Prompt, generate
from bench.parity.oracle import Oracle
from bench.parity.verdict import Step, error_of_the_oracle, faults_of, steps_of


@dataclass(frozen=True)
class Comparison:
    generated: Generated
    steps: Sequence[Step]  # Of all prompts.
    faults: Sequence[str]  # Empty if Shoal agrees with transformers.
    # Set if transformers' fp32 is itself too far from its fp64 to judge. The steps are then judged in fp64.
    oracle_error: float | None

    @property
    def differences(self) -> list[Step]:
        """Without any, transformers would have generated the very same tokens by itself."""
        return [step for step in self.steps if step.differs]


def compare(
    folder: Path, prompts: Sequence[Prompt], new_tokens: int, dtype: str, *flags: object
) -> Comparison:
    """The prompts share one run of `shoal generate`, which also gets `flags`."""
    generated = generate(folder, prompts, new_tokens, "--dtype", dtype, *flags)
    has_text = any(isinstance(prompt, str) for prompt in prompts)
    tokenizer = (
        AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False) if has_text else None
    )
    prompt_ids, faults = [], []
    for index, (prompt, reply) in enumerate(zip(prompts, generated.replies, strict=True)):
        if len(reply.token_ids) != new_tokens:
            faults.append(f"prompt {index}: Shoal gives {len(reply.token_ids)} tokens, not {new_tokens}")
        if isinstance(prompt, str):
            assert tokenizer is not None
            ids = tokenizer.encode(prompt)
            # After the prompt, since some tokenizers drop the space that starts a text.
            before, after = tokenizer.batch_decode([ids, [*ids, *reply.token_ids]], skip_special_tokens=True)
            if (text := after.removeprefix(before)) != reply.text:
                faults.append(f"prompt {index}: Shoal decodes {reply.text!r}, and transformers {text!r}")
        else:
            ids = prompt
        prompt_ids.append(ids)

    def judge(precision: torch.dtype) -> list[Step]:
        oracle = Oracle(folder, dtype, precision)  # Only now, so that the weights are in memory once.
        steps = []
        for index, (ids, reply) in enumerate(zip(prompt_ids, generated.replies, strict=True)):
            steps += steps_of(index, reply, oracle.opinions(ids, reply.token_ids))
        return steps

    steps, oracle_error = judge(torch.float32), None
    if dtype == "fp32" and any(faults_of(steps, dtype)):
        in_fp64 = judge(torch.float64)
        if oracle_error := error_of_the_oracle(steps, in_fp64):
            steps = in_fp64
    return Comparison(generated, steps, [*faults, *faults_of(steps, dtype, oracle_error)], oracle_error)
