import json
import os
from collections.abc import Sequence
from typing import Any

from shoal import _native, _world, comm
from shoal.mii._options import ModelOptions, read_model_options
from shoal.mii._response import Response


class MIIPipeline:
    """Every rank of the job makes one and calls it. Together they hold one copy of the model."""

    def __init__(self, options: ModelOptions, all_rank_output: bool) -> None:
        comm.init_distributed()
        world = _world.world().split(0, "the pipeline's ranks")
        if options.tensor_parallel not in (None, world.size):
            raise _native.InputError(
                f"tensor_parallel is {options.tensor_parallel}, but the job's rank count is {world.size}; "
                f"start the script with `shoal launch --num_gpus {options.tensor_parallel}`"
            )
        self.is_rank_0 = world.rank == 0
        self._gets_output = self.is_rank_0 or all_rank_output
        self._defaults = options.call_defaults()
        self._engine: _native.Pipeline | None = _native.Pipeline(
            world,
            model=options.model_name_or_path,
            dtype=options.dtype,
            quantize=options.quantize,
            tokenizer=options.tokenizer,
            generation_config=options.generation_config,
            max_length=options.max_length,
            kv_cache_tokens=options.kv_cache_tokens,
            max_batch_tokens=options.max_batch_tokens,
            speculate=options.speculate,
        )

    def __call__(self, prompts: str | Sequence[str], **generate_kwargs: Any) -> list[Response]:
        """A response for each prompt, in order. Other ranks get none, unless `all_rank_output` was set.

        With `json_schema`, a dict, each response that ends with "stop" is an instance of it.
        """
        if self._engine is None:
            raise RuntimeError("this pipeline has been destroyed; make a new one")
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if not all(isinstance(prompt, str) for prompt in listed):
            raise _native.InputError("prompts must be a string or a list of strings")
        responses = json.loads(self._engine.generate(listed, json.dumps(self._defaults | generate_kwargs)))
        return [Response.from_msg_dict(fields) for fields in responses] if self._gets_output else []

    def destroy(self) -> None:
        self._engine = None


def pipeline(
    model_name_or_path: str | os.PathLike[str] = "",
    model_config: dict[str, Any] | None = None,
    all_rank_output: bool = False,
    **kwargs: Any,
) -> MIIPipeline:
    """Loads a model into this process, or splits it among the ranks of the job that runs this script."""
    return MIIPipeline(read_model_options(model_name_or_path, (model_config or {}) | kwargs), all_rank_output)
