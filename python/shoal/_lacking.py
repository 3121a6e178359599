"""The parts of DeepSpeed that Shoal lacks.

Scripts import many names that they use only under some flag, or only in `isinstance`. So the import of such
a name succeeds, and its use raises.
"""

import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any, NoReturn

_PIPELINE = ("pipeline parallelism", "use ZeRO stage 3 or tensor_parallel.autotp_size")
_ULYSSES = ("sequence parallelism", "use activation checkpointing or tensor_parallel.autotp_size")
_KERNEL_LAYERS = ("DeepSpeed's fused transformer layers", "use the model's own layers")
_ZERO_INTERNALS = ("ZeRO's optimizer classes and memory estimators", "use initialize, or `shoal plan`")

# The feature and what to do instead, by module. A module's submodules are covered too.
_MODULES = {
    "autotuning": ("autotuning", "`shoal plan` shows what each stage needs"),
    "compile": ("DeepCompile", "use engine.compile"),
    "compression": ("compression training", "train first, and generate with --quantize"),
    "elasticity": ("elastic training", "resume from a checkpoint, which any rank count can load"),
    "inference": ("DeepSpeed's inference kernels", "use init_inference or shoal.mii"),
    "linear": ("OptimizedLinear", "use PEFT's LoRA"),
    "module_inject": ("kernel injection", "use init_inference, which splits the model's own layers"),
    "moe": ("expert parallelism", "use the model's own experts under ZeRO"),
    "ops.aio": ("the DeepNVMe handles", 'set an offload device of "nvme" in the config'),
    "ops.sparse_attention": ("sparse attention", "use the model's own attention"),
    "ops.transformer": _KERNEL_LAYERS,
    "pipe": _PIPELINE,
    "profiling": ("the flops profiler", "use torch.utils.flop_counter"),
    "runtime.hybrid_engine": ("the hybrid engine", "call generate on the training engine"),
    "runtime.pipe": _PIPELINE,
    "runtime.sequence_parallel": _ULYSSES,
    "runtime.zero.stage3": _ZERO_INTERNALS,
    "runtime.zero.stage_1_and_2": _ZERO_INTERNALS,
    "sequence": _ULYSSES,
    "utils.groups": ("the getters of process groups", "use shoal.comm and the engine's attributes"),
}


def lacking(name: str, feature: str, advice: str) -> Any:
    """A class that stands in for a class or function, and raises when it or any method is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"Shoal does not have {feature} (DeepSpeed's {name}); {advice}")

    class Refusing(type):
        def __getattr__(cls, attribute: str) -> Any:
            if attribute.startswith("_"):
                raise AttributeError(attribute)
            return refuse

    return Refusing(name, (), {"__new__": refuse})


class _LackingModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, lacking(name, *_entry_for(self.__name__)))
        return getattr(self, name)


def _entry_for(module: str) -> tuple[str, ...]:
    return next((entry for name, entry in _MODULES.items() if f"{module}.".startswith(f"shoal.{name}.")), ())


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if _entry_for(name) else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _LackingModule(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


sys.meta_path.append(_Finder())

moe = importlib.import_module("shoal.moe")
pipe = importlib.import_module("shoal.pipe")
PipelineEngine = lacking("PipelineEngine", *_PIPELINE)
PipelineModule = lacking("PipelineModule", *_PIPELINE)
DeepSpeedTransformerConfig = lacking("DeepSpeedTransformerConfig", *_KERNEL_LAYERS)
DeepSpeedTransformerLayer = lacking("DeepSpeedTransformerLayer", *_KERNEL_LAYERS)
