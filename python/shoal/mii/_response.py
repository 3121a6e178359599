import dataclasses
import enum
from typing import Any


class GenerationFinishReason(str, enum.Enum):
    STOP = "stop"
    LENGTH = "length"
    NONE = "none"  # In the middle of a stream.

    __str__ = str.__str__


@dataclasses.dataclass(repr=False)
class Response:
    """The lengths are in tokens. It prints as its text."""

    generated_text: str
    prompt_length: int
    generated_length: int
    finish_reason: GenerationFinishReason

    @staticmethod
    def from_msg_dict(fields: dict[str, Any]) -> "Response":
        response = Response(**fields)
        response.finish_reason = GenerationFinishReason(response.finish_reason)
        return response

    def to_msg_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"finish_reason": self.finish_reason.value}

    def __repr__(self) -> str:
        return self.generated_text
