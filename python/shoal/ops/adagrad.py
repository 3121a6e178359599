from shoal.ops._optimizer import NativeOptimizer, Parameters


class DeepSpeedCPUAdagrad(NativeOptimizer):
    def __init__(
        self,
        model_params: Parameters,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, "Adagrad", dict(lr=lr, eps=eps, weight_decay=weight_decay), amsgrad)
