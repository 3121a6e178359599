"""transformers in fp32 or fp64 on the rounded weights, fed tokens that someone else chose."""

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


def round_gemma_scales(module: torch.nn.Module, rounding: torch.dtype) -> None:
    """Gemma holds the scales of its embeddings and layers in the weights' dtype."""
    if hasattr(module, "scalar_embed_scale"):
        module.embed_scale = torch.tensor(module.scalar_embed_scale).to(rounding)
    if hasattr(module, "layer_scalar"):
        module.layer_scalar = module.get_buffer("layer_scalar").to(rounding)


def stays_in_fp32(module: torch.nn.Module, name: str) -> bool:
    """Shoal never rounds a sigmoid router, nor the decay rates and the norm of the gated delta rule."""
    is_gated_norm = type(module).__name__.endswith("RMSNormGated")
    return hasattr(module, "e_score_correction_bias") or is_gated_norm or name == "A_log"


def widen_while_running(module: torch.nn.Module, rounding: torch.dtype, wide: torch.dtype) -> None:
    """The module's own weights are wide only during its forward pass, which halves a large model's memory."""
    weights = dict(module.named_parameters(recurse=False))
    if hasattr(module, "conv1d"):  # The gated delta rule reads this weight without calling its module.
        weights["conv1d"] = module.get_parameter("conv1d.weight")
    stored = {name: weight.data for name, weight in weights.items()}

    def widen(*_: object) -> None:
        for name, weight in weights.items():
            weight.data = stored[name].to(torch.float32 if stays_in_fp32(module, name) else rounding).to(wide)

    def restore(*_: object) -> None:
        for name, weight in weights.items():
            weight.data = stored[name]

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


def gaps_below_the_best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """For each row, how far the next score is below the `count` best."""
    best = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).topk(count + 1).values
    return best[:, -2] - best[:, -1]


def routing_gaps(router: torch.nn.Module, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each token, the change in a logit that would send it to another expert."""
    logits, top_k = outputs[0], outputs[-1].shape[-1]
    if hasattr(router, "per_expert_scale"):  # Gemma 4's router returns probabilities.
        logits = logits.log()
    if not hasattr(router, "e_score_correction_bias"):
        return gaps_below_the_best(logits, top_k)
    groups = (logits.sigmoid() + router.e_score_correction_bias).unflatten(1, (router.num_group, -1))
    group_scores = groups.topk(2).values.sum(-1)
    dropped = group_scores < group_scores.topk(router.topk_group).values[:, -1:]
    scores = groups.masked_fill(dropped.unsqueeze(2), -math.inf).flatten(1)
    gaps = gaps_below_the_best(scores, top_k).minimum(gaps_below_the_best(group_scores, router.topk_group))
    return 4 * gaps  # The sigmoid's slope is at most a quarter.


class Oracle:
    def __init__(self, folder: Path, dtype: str, precision: torch.dtype = torch.float32) -> None:
        is_wrapped = "text_config" in AutoConfig.from_pretrained(folder).sub_configs
        model_class = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
        # The grouped form of the experts refuses widths that are no multiple of 16 bytes.
        self._model = model_class.from_pretrained(
            folder, dtype=lossless_dtype(folder), experts_implementation="eager"
        ).eval()
        if getattr(self._model.config.get_text_config(), "attn_logit_softcapping", None):
            self._model.set_attn_implementation("eager")  # The default form ignores the cap.
        self._routing_gaps: list[torch.Tensor] = []  # Of the latest pass: [tokens] for each sparse layer.
        for module in self._model.modules():
            round_gemma_scales(module, DTYPES[dtype])
            widen_while_running(module, DTYPES[dtype], precision)
            if type(module).__name__.lower().endswith(("topkrouter", "textrouter")):
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router: torch.nn.Module, _: object, outputs: Sequence[torch.Tensor]) -> None:
        self._routing_gaps.append(routing_gaps(router, outputs))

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
