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
            weight, nesterov = weight.mT, nesterov.mT
        blocks = nesterov.flatten(0, -2).split(block_rows)
        direction = torch.cat([orthogonalised(block) for block in blocks]).view(weight.shape)
        scale = max(1, block_rows / weight.shape[-1]) ** 0.5
        weight.copy_(weight * (1 - lr * weight_decay) - lr * scale * direction)


class ZenFlow(torch.optim.Optimizer):
    """AdamW as docs/offload.md describes it under ZenFlow, with masks over whole tensors."""

    def __init__(self, groups, section, steps_per_epoch, transposed, lr, betas, eps, weight_decay):
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.ratio = section.get("topk_ratio", 0.1)
        by_step = section.get("select_strategy") == "step"
        self.select_every = section.get("select_interval", 1) * (1 if by_step else steps_per_epoch)
        self.interval = section.get("update_interval", "auto")
        self.auto_ratio = section.get("auto_ratio", 0.99)
        self.warm_up = section.get("full_warm_up_rounds", 0)
        self.overlap = section.get("overlap_step", False)
        self.transposed = transposed
        self.steps = 0
        self.rest_updates = self.warm_up

    def adamw(self, group, gradient, mask, count):
        """Moves the moments under `mask`, and returns the weight that they give there."""
        weight, (beta1, beta2) = group["params"][0], group["betas"]
        first = group["first"] = torch.where(mask, group["first"].lerp(gradient, 1 - beta1), group["first"])
        second = group["second"].lerp(gradient.square(), 1 - beta2)
        second = group["second"] = torch.where(mask, second, group["second"])
        direction = first / (1 - beta1**count) / ((second / (1 - beta2**count)).sqrt() + group["eps"])
        return weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction

    def scores(self, group):
        gradient = group["params"][0].grad.double().abs()
        axis = gradient.ndim - (2 if self.transposed(group["name"]) else 1)
        return gradient.sum([other for other in range(gradient.ndim) if other != axis], keepdim=True)

    def install(self, group):
        if (weights := group.pop("next", None)) is not None:
            group["params"][0].copy_(torch.where(group["important"], group["params"][0], weights))

    def select(self, group):
        self.install(group)
        scores = self.scores(group)
        count = max(1, int(self.ratio * scores.numel())) if self.ratio else 0
        chosen = torch.zeros(scores.numel(), dtype=torch.bool)
        chosen[scores.flatten().argsort(descending=True, stable=True)[:count]] = True
        before, group["important"] = group.get("important"), chosen.view(scores.shape)
        if before is None:
            return
        for name, beta in zip(("first", "second"), group["betas"], strict=True):
            filled = torch.tensor([1 - beta**self.rest_updates, 1 - beta**self.steps])
            group[name] = group[name] * filled[group["important"].long()] / filled[before.long()]

    def rest_is_due(self, matrices):
        if self.interval != "auto":
            return (self.steps - self.warm_up) % self.interval == 0
        caught_up = 0
        for group in matrices:
            scores, important = self.scores(group), group["important"]
            group["masses"].append((float(scores[important].mean()), float(scores[~important].mean())))
            important_masses, rest_masses = zip(*group["masses"], strict=True)
            caught_up += sum(rest_masses) >= sum(important_masses) / len(important_masses)
        return caught_up >= max(1, int(self.auto_ratio * len(matrices)))

    @torch.no_grad()
    def step(self):
        selecting = self.steps == self.warm_up or self.steps % self.select_every == 0
        matrices = []
        for group in self.param_groups:
            weight = group["params"][0]
            if self.steps == 0:
                group |= {"first": weight * 0, "second": weight * 0, "gradients": [], "masses": []}
            if weight.ndim > 1 and self.steps >= self.warm_up:
                matrices.append(group)
                group["gradients"].append(weight.grad.clone())
                if selecting:
                    self.select(group)
            mask = group.get("important", torch.tensor(True))
            weight.copy_(torch.where(mask, self.adamw(group, weight.grad, mask, self.steps + 1), weight))
        self.steps += 1
        if not matrices or not (self.rest_is_due(matrices) or self.steps % self.select_every == 0):
            return
        self.update_rest(matrices)

    @torch.no_grad()
    def finish(self):
        """Ends the interval, for the final model."""
        matrices = [group for group in self.param_groups if "important" in group]
        self.update_rest([group for group in matrices if group["gradients"]])
        for group in matrices:
            self.install(group)

    def update_rest(self, matrices):
        self.rest_updates += 1
        for group in matrices:
            self.install(group)
            mean = torch.stack(group["gradients"]).mean(0)
            group |= {"gradients": [], "masses": []}
            group["next"] = self.adamw(group, mean, ~group["important"], self.rest_updates)
            if not self.overlap:
                self.install(group)
