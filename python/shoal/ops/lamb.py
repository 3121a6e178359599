from shoal.ops._optimizer import Betas, NativeOptimizer, Parameters


class FusedLamb(NativeOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm:
            raise NotImplementedError(
                "Shoal's FusedLamb has no max_grad_norm; set the config's gradient_clipping"
            )
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        bounds = dict(eps_inside_sqrt=eps_inside_sqrt, max_coeff=max_coeff, min_coeff=min_coeff)
        super().__init__(params, "Lamb", defaults | bounds, amsgrad)
