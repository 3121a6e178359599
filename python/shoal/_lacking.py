"""What happens when a script reaches for a part of DeepSpeed that Shoal lacks.

A name in the tables of _lacking_names can be imported, and raises when it is used. Any other name raises at
once. Both errors are a NotImplementedError that gives an alternative. The second kind is also an
AttributeError or ImportError, so that `hasattr` and `try: import` still work as feature tests.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any, NoReturn

from torch import nn

from shoal._lacking_names import ADVICE, MERGED, MODULES, NAMES, PARAMETER_ATTRIBUTES, Reason


class LackingAttributeError(AttributeError, NotImplementedError):
    pass


class LackingImportError(ModuleNotFoundError, NotImplementedError):
    """Its `name` is unset. If it were set, `from module import x` would raise Python's own error instead."""


def lacking(name: str, feature: str, advice: str) -> Any:
    """A class that stands in for a class or function, and raises when it or any attribute is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"Shoal does not have {feature} (DeepSpeed's {name}); {advice}")

    class Refusing(type):
        def __getattr__(cls, attribute: str) -> Any:
            if attribute.startswith("_"):
                raise AttributeError(attribute)
            return lacking(attribute, feature, advice)

    # An `except` clause accepts only exceptions.
    return Refusing(name, (Exception,) if name.endswith(("Error", "Exception")) else (), {"__new__": refuse})


def no_attribute(owner: str, name: str, advice: str) -> AttributeError:
    """For the `__getattr__` of an object that takes the place of one of DeepSpeed's."""
    return LackingAttributeError(
        f"{owner} has no attribute {name!r}. If DeepSpeed has it, Shoal does not; {advice}"
    )


def no_module(name: str) -> None:
    """For a finder's `find_spec`. It raises for an import, and returns for importlib.util.find_spec."""
    if sys._getframe(3).f_code is not importlib.util.find_spec.__code__:
        raise LackingImportError(_complaint(name))


def cover(module: types.ModuleType) -> None:
    """Gives a module a `__getattr__` that imports submodules at first use, and explains missing names."""
    own = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        full_name = f"{module.__name__}.{name}"
        path = _path_of(full_name)
        reason = NAMES.get(path) or _reason_inside(path)
        if reason and path not in MODULES:
            setattr(module, name, lacking(name, *reason))
            return getattr(module, name)
        if own is not None:
            with contextlib.suppress(AttributeError):
                return own(name)
        for submodule in (full_name, f"shoal.{path}"):
            if name.isidentifier() and (submodule in sys.modules or importlib.util.find_spec(submodule)):
                return importlib.import_module(submodule)
        raise LackingAttributeError(_complaint(full_name))

    # As a package, it lets `from module import name` reach the finder, whose error Python passes on.
    vars(module).setdefault("__path__", [])
    vars(module)["__getattr__"] = find


def cover_package() -> None:
    """Applies `cover` to the public modules imported so far, and installs the finder for the others."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "shoal" and "._" not in name:
            cover(module)
    sys.modules.update({f"shoal.{name}": sys.modules[f"shoal.{home}"] for name, home in MERGED.items()})
    sys.meta_path.append(_Finder())


@functools.cache
def cover_parameters() -> None:
    """Makes nn.Parameter explain the attributes that only DeepSpeed's stage 3 parameters have."""
    for name in PARAMETER_ATTRIBUTES:
        setattr(nn.Parameter, name, _LackingOnParameters(name))


class _LackingOnParameters:
    """A descriptor with no `__set__`, so a script can still assign the attribute and read it back."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, parameter: object, owner: object = None) -> NoReturn:
        raise no_attribute("a parameter", self._name, ADVICE["runtime.zero."])


def _path_of(name: str) -> str:
    """In DeepSpeed, `zero` is another name for `runtime.zero`."""
    path = name.partition(".")[2]
    return f"runtime.{path}" if path.startswith("zero.") else path


def _reason_inside(path: str) -> Reason | None:
    """The reason for a module in MODULES or any name in it. None for a constant, which has no stand-in."""
    last = path.rpartition(".")[2]
    return None if last.isupper() and "_" in last else _module_around(path)


def _module_around(path: str) -> Reason | None:
    return next((reason for name, reason in MODULES.items() if f"{path}.".startswith(f"{name}.")), None)


def _complaint(name: str) -> str:
    path = _path_of(name)
    reason = _module_around(path)
    advice = reason[1] if reason else ADVICE[max(filter(path.startswith, ADVICE), key=len)]
    return f"Shoal does not have deepspeed.{path}; {advice}"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is last in sys.meta_path, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("shoal.") or name.startswith("shoal._"):
            return None
        if _reason_inside(_path_of(name)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        no_module(name)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        cover(module)
