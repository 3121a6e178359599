"""Which of DeepSpeed's names Shoal lacks or keeps elsewhere, by their path below the package."""

Reason = tuple[str, str]  # The feature that is missing, and what to do instead.

_PIPELINE = ("pipeline parallelism", "use ZeRO stage 3 or tensor_parallel.autotp_size")
_ULYSSES = ("sequence parallelism", "use activation checkpointing or tensor_parallel.autotp_size")
_KERNEL_LAYERS = ("DeepSpeed's fused transformer layers", "use the model's own layers")
_INFERENCE = ("DeepSpeed's inference kernels", "use init_inference or shoal.mii")
_INJECTION = ("kernel injection", "use init_inference, which splits the model's own layers")
_HYBRID = ("the hybrid engine", "call generate on the training engine")
_TILING = ("tiled layers", "use nn.Linear under ZeRO stage 3 or tensor_parallel.autotp_size")
_WRAPPERS = ("ZeRO's optimizer classes and memory estimators", "use initialize, or `shoal plan`")
_CONFIG = ("config objects", "read engine.config, which is a dict, or call the engine's getters")

# Scripts import these at their top, and use them only under some flag or in `isinstance`. So they get
# stand-ins, as does every name inside a module.
MODULES: dict[str, Reason] = {
    "autotuning": ("autotuning", "`shoal plan` shows what each stage needs"),
    "compile": ("DeepCompile", "use engine.compile"),
    "compression": ("compression training", "train first, and generate with --quantize"),
    "elasticity": ("elastic training", "resume from a checkpoint, which any rank count can load"),
    "inference": _INFERENCE,
    "linear": ("OptimizedLinear", "use PEFT's LoRA"),
    "model_implementations": _INFERENCE,
    "module_inject": _INJECTION,
    "moe": ("expert parallelism", "use the model's own experts under ZeRO"),
    "ops.aio": ("the DeepNVMe handles", 'set an offload device of "nvme" in the config'),
    "ops.sparse_attention": ("sparse attention", "use the model's own attention"),
    "ops.transformer": _KERNEL_LAYERS,
    "pipe": _PIPELINE,
    "profiling": ("the flops profiler", "use torch.utils.flop_counter"),
    "runtime.bf16_optimizer": _WRAPPERS,
    "runtime.fp16": _WRAPPERS,
    "runtime.hybrid_engine": _HYBRID,
    "runtime.pipe": _PIPELINE,
    "runtime.sequence_parallel": _ULYSSES,
    "runtime.zero.parameter_offload": _WRAPPERS,
    "runtime.zero.stage3": _WRAPPERS,
    "runtime.zero.stage_1_and_2": _WRAPPERS,
    "runtime.zero.tiling": _TILING,
    "sequence": _ULYSSES,
    "utils.groups": ("the getters of process groups", "use shoal.comm and the engine's attributes"),
}
NAMES: dict[str, Reason] = {
    "DeepSpeedConfig": _CONFIG,
    "DeepSpeedHybridEngine": _HYBRID,
    "DeepSpeedInferenceConfig": _INFERENCE,
    "DeepSpeedTransformerConfig": _KERNEL_LAYERS,
    "DeepSpeedTransformerLayer": _KERNEL_LAYERS,
    "DualPipeVEngine": _PIPELINE,
    "DualPipeVModule": _PIPELINE,
    "PipelineEngine": _PIPELINE,
    "PipelineModule": _PIPELINE,
    "default_inference_config": _INFERENCE,
    "replace_transformer_layer": _INJECTION,
    "comm.log_summary": ("the communication logger", "use wall_clock_breakdown or torch.profiler"),
    "ops.DeepSpeedTransformerConfig": _KERNEL_LAYERS,
    "ops.DeepSpeedTransformerLayer": _KERNEL_LAYERS,
    "runtime.config.DeepSpeedConfig": _CONFIG,
    "runtime.zero.DeepSpeedZeRoOffload": _WRAPPERS,
    "runtime.zero.TiledLinear": _TILING,
    "runtime.zero.TiledLinearReturnBias": _TILING,
}

# Any other name fails at once, so that code which tries it first can fall back. Its error has the advice of
# the longest of these that its path starts with.
ADVICE = {
    "": "docs/migrating.md lists what there is",
    "checkpoint.": "use load_checkpoint, which loads under any layout",
    "comm.": "use torch.distributed",
    "launcher.": "use `shoal launch`",
    "monitor.": "enable a monitor in the config, and call engine.monitor.write_events",
    "ops.": "use the optimizers of shoal.ops or torch.optim",
    "runtime.": "use the engine's methods, which docs/python.md lists",
    "runtime.config": _CONFIG[1],
    "runtime.constants": "write the config's key as a string",
    "runtime.data_pipeline": "order and shorten the rows in your own sampler",
    "runtime.utils.": "use torch.nn.utils, engine.get_global_grad_norm or the config's gradient_clipping",
    "runtime.zero.": "use zero.Init, zero.GatheredParameters and the safe_get and safe_set helpers of utils",
    "runtime.zero.config": _CONFIG[1],
    "utils.timer": "set wall_clock_breakdown in the config, or use torch.profiler",
    "utils.zero_to_fp32.": "use get_fp32_state_dict_from_zero_checkpoint",
}

PARAMETER_ATTRIBUTES = [
    "aligned_size",
    "all_gather",
    "all_gather_coalesced",
    "convert_to_zero_parameters",
    "ds_active_sub_modules",
    "ds_param_type",
    "ds_process_group",
    "ds_secondary_tensor",
    "ds_summary",
    "ds_tensor",
    "padding_size",
    "partition",
]

# DeepSpeed's modules whose names Shoal has in another.
MERGED = {
    "accelerator.real_accelerator": "accelerator",
    "comm.comm": "comm",
    "ops.adagrad.cpu_adagrad": "ops.adagrad",
    "ops.adam.cpu_adam": "ops.adam",
    "ops.adam.fused_adam": "ops.adam",
    "ops.lamb.fused_lamb": "ops.lamb",
    "ops.lion.cpu_lion": "ops.lion",
    "ops.lion.fused_lion": "ops.lion",
    "ops.op_builder.builder": "ops.op_builder",
    "utils.tensor_fragment": "utils",
    "utils.z3_leaf_module": "utils",
}
