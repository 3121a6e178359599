"""Lion. The two classes differ only in how their arguments are spelled."""

from shoal.ops._optimizer import Betas, NativeOptimizer, Parameters


class FusedLion(NativeOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, "Lion", dict(lr=lr, betas=betas, weight_decay=weight_decay))
        self.set_grad_none = set_grad_none


class DeepSpeedCPULion(NativeOptimizer):
    def __init__(
        self,
        model_params: Parameters,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, "Lion", dict(lr=lr, betas=betas, weight_decay=weight_decay))
