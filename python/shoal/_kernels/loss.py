"""transformers' loss for language models, with a backward that overwrites the saved log-probabilities."""

from typing import Any

import torch
from torch import Tensor, nn

from shoal._kernels.operands import are_plain

_LOSS_TYPE = "ForCausalLM"
_REDUCTIONS = {"mean": 1, "sum": 2}  # As ATen numbers them.
_CHUNK_ELEMENTS = 2**18  # Stays in the cache between the operations on it.


def is_stock(model: nn.Module) -> bool:
    """Whether it is one of transformers' causal language models, and still has its default loss."""
    if vars(model).get("loss_type") != _LOSS_TYPE or hasattr(model, "_loss_function"):
        return False
    loss = getattr(model, "loss_function", None)
    return getattr(loss, "__module__", None) == "transformers.loss.loss_utils"


def loss_function(model: nn.Module, *arguments: Any, **options: Any) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    own = LOSS_MAPPING.get(model.loss_type, LOSS_MAPPING[_LOSS_TYPE])
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return own(*arguments, **options)
    with _Redirection():
        return own(*arguments, **options)


class _Redirection(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is nn.functional.cross_entropy and _is_plain(*arguments, **options):
            reduction = _REDUCTIONS[options["reduction"]]
            return _CrossEntropy.apply(*arguments, reduction, options["ignore_index"])[0]
        return function(*arguments, **options)


def _is_plain(logits: Tensor, targets: Tensor, reduction: str, ignore_index: int, **others: Any) -> bool:
    """Whether each row has one class, with no weights or smoothing. Bad input is left to ATen."""
    if any(isinstance(one, Tensor) or one not in (None, 0.0) for one in others.values()):
        return False
    is_matrix = are_plain(logits) and logits.dtype == torch.float32 and logits.ndim == 2
    has_classes = targets.dtype == torch.int64 and targets.shape == logits.shape[:1]
    return bool(is_matrix and has_classes and reduction in _REDUCTIONS)


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """Runs ATen's operations, so it gives the same bits.

    The log-probabilities are an output too, since only then can a second derivative flow through them.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, targets: Tensor, reduction: int, ignored: int
    ) -> tuple[Tensor, Tensor]:
        log_probabilities = logits.log_softmax(1)
        loss, count = torch.ops.aten.nll_loss_forward(log_probabilities, targets, None, reduction, ignored)
        context.save_for_backward(log_probabilities, targets, count)
        context.set_materialize_grads(False)
        context.options = reduction, ignored
        return loss, log_probabilities

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, second: Tensor | None) -> tuple[Tensor | None, ...]:
        log_probabilities, targets, count = context.saved_tensors
        gradient = count.new_zeros(()) if gradient is None else gradient

        def gradient_of(rows: Tensor, classes: Tensor) -> Tensor:
            picked = torch.ops.aten.nll_loss_backward(gradient, rows, classes, None, *context.options, count)
            return torch._log_softmax_backward_data(
                picked if second is None else picked + second, rows, 1, rows.dtype
            )

        is_last_use = not (torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph())
        if second is not None or not is_last_use:
            return gradient_of(log_probabilities, targets), None, None, None
        result = log_probabilities.detach()
        chunk = torch.get_num_threads() * max(1, _CHUNK_ELEMENTS // result.shape[1])
        for rows, classes in zip(result.split(chunk), targets.split(chunk), strict=True):
            rows.copy_(gradient_of(rows, classes))
        return result, None, None, None
