"""The update rules that torch.optim lacks, written from their formulas with no thought for speed."""

import torch


class Rule(torch.optim.Optimizer):
    """Calls `update` once per tensor, with a state that starts at zero."""

    def __init__(self, groups, **defaults):
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                state["step"] += 1
                self.update(weight, weight.grad, state, **group)


class Lion(Rule):
    def update(self, weight, gradient, state, *, lr, betas, weight_decay, **_):
        direction = torch.sign(betas[0] * state["mean"] + (1 - betas[0]) * gradient)
        weight.copy_(weight * (1 - lr * weight_decay) - lr * direction)
        state["mean"] = betas[1] * state["mean"] + (1 - betas[1]) * gradient


class Lamb(Rule):
    def update(self, weight, gradient, state, *, lr, betas, eps, weight_decay, min_coeff, max_coeff, **_):
        state["mean"] = betas[0] * state["mean"] + (1 - betas[0]) * gradient
        state["square"] = betas[1] * state["square"] + (1 - betas[1]) * gradient**2
        direction = state["mean"] / (state["square"].sqrt() + eps) + weight_decay * weight
        trust = 1.0
        if weight.norm() > 0 and direction.norm() > 0:
            trust = (weight.norm() / direction.norm()).clamp(min_coeff, max_coeff)
        correction = (1 - betas[1] ** state["step"]) ** 0.5 / (1 - betas[0] ** state["step"])
        weight.sub_(lr * correction * trust * direction)


def orthogonalised(matrix):
    """Five Newton-Schulz rounds. The `gram` method is this polynomial, evaluated in another order."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class Muon(Rule):
    """A group's `block_rows` is how many rows are orthogonalised together: a head's, or all."""

    def update(self, weight, gradient, state, *, lr, momentum, weight_decay, block_rows, transposed, **_):
        state["mean"] = momentum * state["mean"] + (1 - momentum) * gradient
        nesterov = momentum * state["mean"] + (1 - momentum) * gradient
        if transposed:
            weight, nesterov = weight.T, nesterov.T
        blocks = nesterov.flatten(0, -2).split(block_rows)
        direction = torch.cat([orthogonalised(block) for block in blocks]).view(weight.shape)
        scale = max(1, block_rows / weight.shape[-1]) ** 0.5
        weight.copy_(weight * (1 - lr * weight_decay) - lr * scale * direction)
