"""Turns a torch optimizer's groups into the native engine's rules."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn, optim

from shoal import _native
from shoal._engine import parameters
from shoal._engine.foreign import Elementwise, Group, State
from shoal._native import InputError

_NATIVE = {optim.AdamW: "AdamW", optim.Adam: "Adam", optim.Adagrad: "Adagrad", optim.SGD: "SGD"}
_BEYOND_NATIVE = ["amsgrad", "maximize", "lr_decay", "initial_accumulator_value"]
_ELEMENTWISE = [
    *_NATIVE,
    optim.Adadelta,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
]


class Layout(NamedTuple):
    """The facts about a parameter that cannot change without making a new native engine."""

    is_elementwise: bool  # Whether the torch optimizer's own step updates its shards.
    state_names: list[str]


def roles_of(model: nn.Module) -> dict[nn.Parameter, str]:
    """Sorts parameters for Muon, which updates only matrices. A tied one is an embedding if any use is."""
    roles: dict[nn.Parameter, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            embeds = isinstance(module, nn.Embedding | nn.EmbeddingBag) or any(
                part in name.lower() for part in ("embed", "lm_head")
            )
            if parameter.dim() < 2:
                roles[parameter] = "vector"
            elif embeds or parameter not in roles:
                roles[parameter] = "embedding" if embeds else "matrix"
    return roles


class ConfiguredOptimizer(optim.Optimizer):  # type: ignore[misc]
    """The groups of the optimizer that a config names, for schedulers to write and the engine to read."""

    def __init__(self, params: list[Any], rule: str, defaults: Group, roles: dict[nn.Parameter, str]) -> None:
        self.shoal_rule = rule
        groups = params if params and isinstance(params[0], dict) else [{"params": params}]
        if rule == "Muon":
            rates = {"muon": defaults.pop("muon_lr"), "adam": defaults["lr"]}
            groups = [half for group in groups for half in _split_for_muon(group, rates, roles)]
        super().__init__(groups, defaults)

    def step(self, closure: Any = None) -> None:
        raise InputError("the config's optimizer can step only while its engine lives; call initialize again")


def _split_for_muon(group: Group, rates: dict[str, float], roles: dict[nn.Parameter, str]) -> Iterable[Group]:
    members = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
    for name, rate in rates.items():
        use_muon = name == "muon"
        half = [p for p in members if p.requires_grad and (roles.get(p) == "matrix") == use_muon]
        if half:
            own = group.get(f"{name}_lr", group.get("lr", rate))
            label = "-".join(filter(None, [group.get("name"), name, "params"]))
            yield group | {"params": half, "use_muon": use_muon, "lr": own, "name": label}


def _native_kind(optimizer: optim.Optimizer, group: Group) -> str | None:
    if (kind := getattr(optimizer, "shoal_rule", None)) is not None:
        return "AdamW" if kind == "Muon" and not group.get("use_muon") else str(kind)
    if any(group.get(key) for key in _BEYOND_NATIVE):
        return None
    kind = _NATIVE.get(stepping_class(optimizer))
    return "AdamW" if kind == "Adam" and group.get("decoupled_weight_decay") else kind


def stepping_class(optimizer: optim.Optimizer) -> type:
    """The class whose step it runs. torch wraps an inherited step anew in each class that is instantiated."""
    step = inspect.unwrap(type(optimizer).step)
    return [kind for kind in type(optimizer).__mro__ if inspect.unwrap(getattr(kind, "step", id)) is step][-1]


def _wrapped_step(optimizer: optim.Optimizer) -> Any:
    """A step that the script has put on this one object. A scheduler's wrapper only notes the call."""
    step = vars(optimizer).get("step")
    return None if hasattr(step, "_wrapped_by_lr_sched") else step


class Rules:
    """The rule of each of an optimizer's parameters, as its groups are at any moment.

    Each parameter is a group of its own to the native engine, so that it may move among the optimizer's.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.wrapped_step = _wrapped_step(optimizer)
        self.needs_whole_tensors = not (
            hasattr(optimizer, "shoal_rule")
            or getattr(optimizer, "shoal_elementwise", False)
            or (stepping_class(optimizer) in _ELEMENTWISE and self.wrapped_step is None)
        )
        kinds = [_native_kind(optimizer, group) for group in optimizer.param_groups]
        self.name = "Muon" if "Muon" in kinds else kinds[0] or type(optimizer).__name__
        if self.needs_whole_tensors:  # Its state is of no use to a native rule of the same name.
            self.name = f"{type(optimizer).__name__} on whole tensors"
        # By parameter name: the state that the engine does not store, such as an elementwise rule's step.
        self.scalars: dict[str, State] = {}
        self.elementwise = Elementwise(optimizer, self.scalars)
        self.layout: dict[nn.Parameter, Layout] = {}
        self.lay_out()

    def lay_out(self) -> None:
        """Records the groups as they are now, for a native engine that is about to be made."""
        self.layout, self._rules = self._read_groups()
        self.group_of = {parameter: index for index, parameter in enumerate(self._rules)}

    def fit_engine(self) -> bool:
        """Whether the native engine has a place for each parameter and state that the groups now need."""
        layout, rules = self._read_groups()
        if fits := layout == self.layout:
            self._rules = {parameter: rules.get(parameter, rule) for parameter, rule in self._rules.items()}
        return fits

    def now(self) -> list[_native.Rule]:
        """The rules, in the order of `group_of`. If the groups no longer fit, the last rules that did."""
        self.fit_engine()
        return list(self._rules.values())

    def _read_groups(self) -> tuple[dict[nn.Parameter, Layout], dict[nn.Parameter, _native.Rule]]:
        layouts, rules = {}, {}
        for group in self.optimizer.param_groups:
            layout, rule = self._read_group(group)
            for parameter in group["params"]:
                rules[parameter] = rule
                # A parameter that is frozen later keeps its state in the engine.
                if parameter in self.layout or (parameter.requires_grad and parameters.can_shard(parameter)):
                    layouts[parameter] = layout
        return layouts, rules

    def _read_group(self, group: Group) -> tuple[Layout, _native.Rule]:
        if self.needs_whole_tensors:
            return Layout(False, []), _native.Rule.foreign([], lambda *_: None)
        if (kind := _native_kind(self.optimizer, group)) is None:
            return Layout(True, self.elementwise.state_names(group)), self.elementwise.rule(group)
        return Layout(False, _native.UpdateRule(kind, group).state_names()), _native.Rule(kind, group)
