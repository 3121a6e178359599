"""What counts as agreeing with the oracle."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.generation import Reply

FP32_TOLERANCE = 1e-4  # Of every log-probability.


@dataclass(frozen=True)
class NearTie:
    """Gaps so small that rounding the KV cache, which the oracle does not do, may reverse a choice."""

    logits: float  # From the oracle's best token to ours.
    routing: float  # In router logits, from the last chosen expert to the next.


# bf16 has three bits fewer than fp16.
NEAR_TIES = {"fp16": NearTie(logits=0.01, routing=0.002), "bf16": NearTie(logits=0.08, routing=0.016)}


@dataclass(frozen=True)
class Opinion:
    """The oracle's, at one place of a reply."""

    logprob: float  # Of our token.
    best_token: int
    best_logprob: float
    routing_gap: float  # The narrowest of all layers. Infinite without experts.


@dataclass(frozen=True)
class Step:
    prompt: int
    place: int
    token: int
    logprob: float
    oracle: Opinion

    @property
    def error(self) -> float:
        return abs(self.logprob - self.oracle.logprob)

    @property
    def shortfall(self) -> float:
        return self.oracle.best_logprob - self.oracle.logprob

    @property
    def differs(self) -> bool:
        return self.token != self.oracle.best_token

    def is_within(self, tie: NearTie) -> bool:
        return self.shortfall <= tie.logits or self.oracle.routing_gap <= tie.routing

    def __str__(self) -> str:
        return (
            f"prompt {self.prompt}, new token {self.place}: Shoal gives {self.token} the log-probability "
            f"{self.logprob:.6f}; transformers gives it {self.oracle.logprob:.6f}, and its best, "
            f"{self.oracle.best_token}, {self.oracle.best_logprob:.6f} "
            f"(routing gap {self.oracle.routing_gap:.2g})"
        )


def steps_of(prompt: int, reply: Reply, opinions: Sequence[Opinion]) -> list[Step]:
    places = enumerate(zip(reply.token_ids, reply.logprobs, opinions, strict=True))
    return [Step(prompt, place, token, logprob, opinion) for place, (token, logprob, opinion) in places]


def error_of_the_oracle(in_fp32: Sequence[Step], in_fp64: Sequence[Step]) -> float | None:
    """The largest error of transformers' fp32 against its own fp64, if that breaks the rule for fp32."""
    pairs = zip(in_fp32, in_fp64, strict=True)
    error = max(abs(rounded.oracle.logprob - exact.oracle.logprob) for rounded, exact in pairs)
    return error if error > FP32_TOLERANCE else None


def faults_of(steps: Sequence[Step], dtype: str, oracle_error: float | None = None) -> Iterator[str]:
    """With an `oracle_error`, the steps hold the opinions of fp64."""
    if dtype == "fp32":
        # Sums in another order have other rounding errors of the same size, so either side's may be larger.
        tolerance = 2 * oracle_error if oracle_error else FP32_TOLERANCE
        yield from (str(step) for step in steps if step.differs or not step.error <= tolerance)
        return
    tie = NEAR_TIES[dtype]
    yield from (str(step) for step in steps if step.differs and not step.is_within(tie))
    # In a deep mixture of experts most tokens meet a near-tie of routing, so the rule above excuses much.
    # The median is bounded, and not the largest error, because a reversed routing does move a few tokens.
    if not (median := statistics.median(step.error for step in steps)) <= tie.logits:
        yield f"the median error of the log-probabilities is {median:.2g}, above {tie.logits}"
