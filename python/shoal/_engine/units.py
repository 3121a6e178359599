"""Divides a model's parameters into units, which are gathered and reduced together, as FSDP's are."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from shoal._native import InputError

ROOT = 0


def _is_of(module: nn.Module, classes: Iterable[type | str]) -> bool:
    own = type(module)
    names = (own.__name__, f"{own.__module__}.{own.__qualname__}")
    return any(kind in names if isinstance(kind, str) else isinstance(module, kind) for kind in classes)


def _set_leaves(
    model: nn.Module, classes: Iterable[type | str], leaf: bool, required: bool
) -> list[nn.Module]:
    classes = list(classes)
    found = [module for module in model.modules() if _is_of(module, classes)]
    if required and not found:
        raise InputError(f"{type(model).__name__} has no module of the classes {classes}")
    for module in found:
        module._z3_leaf = leaf
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Has each module of these classes gathered whole, so that ranks may branch differently inside it."""
    return _set_leaves(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _set_leaves(model, leaf_module_classes, False, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get("_z3_leaf"))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def mark_leaves(model: nn.Module, keys: dict[str, Any]) -> None:
    """Applies a config's zero_optimization.leaf_module."""
    suffixes = tuple(keys.get("name_suffixes") or ())
    for name, module in model.named_modules():
        if (
            name in (keys.get("names") or ())
            or name.endswith(suffixes)
            or _is_of(module, keys.get("classes") or ())
        ):
            module._z3_leaf = True


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _blocks(parent: nn.Module, prefix: str, largest: int) -> Iterator[tuple[str, nn.Module]]:
    """Finds leaf modules and the members of the outermost lists. One larger than `largest` is divided."""
    for name, child in parent.named_children():
        only_holds = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if z3_leaf_module(child):
            if not only_holds:
                yield prefix + name, child
        elif isinstance(parent, nn.ModuleList | nn.Sequential) and not only_holds and _size(child) <= largest:
            yield prefix + name, child
        elif "expert" not in name:  # Which experts run depends on the data.
            yield from _blocks(child, f"{prefix}{name}.", largest)


class Units:
    """A unit for each block of a model, and the root for the rest and for what blocks share.

    A module whose parameters are all persistent enters no unit, so one rank can call it alone.
    """

    def __init__(self, model: nn.Module, persistent: set[nn.Parameter]) -> None:
        self._persistent = persistent
        found = () if z3_leaf_module(model) else _blocks(model, "", _size(model) // 2)
        blocks = {block: name for name, block in found if self._to_gather(block.parameters())}
        self._outside: dict[nn.Module, None] = {}
        holders: dict[nn.Parameter, nn.Module | None] = {}

        def visit(module: nn.Module, block: nn.Module | None) -> None:
            if block is None and module in blocks:
                block = module
            if block is None:
                self._outside[module] = None
            for parameter in module.parameters(recurse=False):
                holders[parameter] = block if holders.get(parameter, block) is block else None
            for child in module.children():
                visit(child, block)

        visit(model, None)
        used = [block for block in dict.fromkeys(holders.values()) if block is not None]
        self.names = [f"{type(model).__name__} (outside its blocks)", *(blocks[block] for block in used)]
        self._model = model
        self._blocks = {block: unit for unit, block in enumerate(used, ROOT + 1)}
        self._of = {parameter: self._blocks.get(block, ROOT) for parameter, block in holders.items()}

    def _to_gather(self, among: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [parameter for parameter in among if parameter not in self._persistent]

    def of(self, parameter: nn.Parameter) -> int:
        return self._of.get(parameter, ROOT)

    def users(self, releases_weights: bool) -> Iterator[tuple[nn.Module, set[int], bool]]:
        """Each module that needs hooks, the units that it enters, and whether no module around it does."""
        for module in self._model.modules():
            units = {self._blocks[module]} if module in self._blocks else set()
            if module is self._model:
                units.add(ROOT)
            is_boundary = bool(units) or "_external_parameters" in vars(module)
            if releases_weights:  # Any module may be called on its own.
                if module in self._outside and self._to_gather(module.parameters()):
                    units.add(ROOT)
                units.update(map(self.of, self._to_gather(module.parameters(recurse=False))))
                units.update(
                    self._of[p] for p in vars(module).get("_external_parameters", ()) if p in self._of
                )
            if units:
                yield module, units, is_boundary
