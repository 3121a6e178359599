"""transformers in fp32 on the rounded weights, fed tokens that someone else chose."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from bench.parity.verdict import Opinion

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def lossless_dtype(folder: Path) -> torch.dtype:
    """The smallest dtype that holds every stored weight exactly. A config may misstate it."""
    stored = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return torch.bfloat16 if stored == {"BF16"} else torch.float16 if stored == {"F16"} else torch.float32


def widen_while_running(module: torch.nn.Module, rounding: torch.dtype) -> None:
    """The module's own weights are fp32 only during its forward pass, which halves a large model's memory."""
    stored = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: object) -> None:
        for weight, values in stored:
            weight.data = values.to(rounding).float()

    def restore(*_: object) -> None:
        for weight, values in stored:
            weight.data = values

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


class Oracle:
    def __init__(self, folder: Path, dtype: str) -> None:
        is_wrapped = "text_config" in AutoConfig.from_pretrained(folder).sub_configs
        model_class = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
        # The grouped form of the experts refuses widths that are no multiple of 16 bytes.
        self._model = model_class.from_pretrained(
            folder, dtype=lossless_dtype(folder), experts_implementation="eager"
        ).eval()
        if getattr(self._model.config.get_text_config(), "attn_logit_softcapping", None):
            self._model.set_attn_implementation("eager")  # The default form ignores the cap.
        # Gemma rounds the scale of its embeddings to the weights' dtype, so it is rounded as they are.
        embedding = self._model.get_input_embeddings()
        if hasattr(embedding, "scalar_embed_scale"):
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale).to(DTYPES[dtype])
        self._routing_gaps: list[torch.Tensor] = []  # Of the latest pass: [tokens] for each sparse layer.
        for module in self._model.modules():
            widen_while_running(module, DTYPES[dtype])
            if type(module).__name__.endswith("TopKRouter") and module.top_k < module.num_experts:
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router: torch.nn.Module, _: object, outputs: Sequence[torch.Tensor]) -> None:
        best = outputs[0].topk(router.top_k + 1).values
        self._routing_gaps.append(best[:, -2] - best[:, -1])

    def opinions(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Opinion]:
        """On each token of `reply`, given the prompt and the tokens before it. It takes one pass."""
        ids = torch.tensor([[*prompt, *reply[:-1]]])
        self._routing_gaps = [torch.full([ids.numel()], math.inf)]
        with torch.no_grad():
            logits = self._model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        logprobs = logits[0, -len(reply) :].double().log_softmax(-1)
        gaps = torch.stack(self._routing_gaps).amin(0)[-len(reply) :]
        return [
            Opinion(row[token].item(), row.argmax().item(), row.max().item(), gap.item())
            for token, row, gap in zip(reply, logprobs, gaps, strict=True)
        ]
