from collections.abc import Callable
from typing import Any

import torch

_CONSTRUCTORS = (torch.empty, torch.zeros, torch.ones, torch.full)


class OnDevice(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A context in which modules make their parameters in `dtype` on `device`; on "meta" they take no memory.

    Unlike `with torch.device("meta")`, it leaves alone the buffers that a module computes, such as RoPE's.
    """

    def __init__(self, dtype: torch.dtype, device: str | torch.device = "meta", enabled: bool = True) -> None:
        super().__init__()
        self.dtype, self.device, self.enabled = dtype, device, enabled

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.enabled and func is torch.cat and args and any(part.is_meta for part in args[0]):
            # Gemma 4's RoPE joins computed values to torch.zeros. `init_inference` computes it again.
            args = [part.to("meta") for part in args[0]], *args[1:]
        if not self.enabled or func not in _CONSTRUCTORS:
            return func(*args, **kwargs)
        device = kwargs.get("device")
        tensor = func(*args, **kwargs | {"device": self.device if device is None else device})
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor
