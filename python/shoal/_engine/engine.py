"""The object that `initialize` returns."""

import contextlib
import enum
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal import _kernels, _native, _stored_weights, _world, comm
from shoal._engine import checkpoints, consolidated
from shoal._engine.backward import expect_loss, mark_scaled
from shoal._engine.config import Config
from shoal._engine.foreign import replacing
from shoal._engine.getters import Getters
from shoal._engine.hooks import Hooks
from shoal._engine.loader import DeepSpeedDataLoader
from shoal._engine.offload_states import OffloadStates
from shoal._engine.optimizers import EngineOptimizer
from shoal._engine.reports import Reports
from shoal._engine.rules import Rules
from shoal._lacking import no_attribute
from shoal._native import InputError


class _Phase(enum.Enum):
    """Where the script is in a step. It may call optimizer.step(), engine.step(), or both in either order."""

    IDLE = enum.auto()
    ACCUMULATING = enum.auto()  # engine.step() has passed a micro-batch since the last update.
    OPTIMIZER_STEPPED = enum.auto()  # optimizer.step() has made an update since the last engine.step().
    STEPPING = enum.auto()  # Inside engine.step(), at a boundary.
    STEPPING_AFTER_OPTIMIZER = enum.auto()  # The same, coming from OPTIMIZER_STEPPED.


def _counter(name: str) -> Any:
    """A view of one of the native engine's counters, which scripts also assign."""
    return property(
        lambda self: getattr(self._train_state, name),
        lambda self, count: setattr(self._train_state, name, int(count)),
    )


class DeepSpeedEngine(nn.Module, Getters, OffloadStates):  # type: ignore[misc]
    """A model in training. Attributes that it lacks are the model's. docs/python.md describes it."""

    global_steps, global_samples = _counter("steps"), _counter("samples")
    micro_steps, skipped_steps = _counter("micro_steps"), _counter("skipped_steps")

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        hooks: Hooks,
        rules: Rules | None,
        lr_scheduler: Any,
        monitor: Any,
        shard_again: Callable[[], Hooks],
    ) -> None:
        super().__init__()
        self.module = model
        self.training = model.training
        self.config = config.given
        self.lr_scheduler = lr_scheduler
        self.monitor = monitor
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.device = _world.device()
        self.local_rank = comm.get_local_rank()
        self.global_rank, self.world_size = _world.world().rank, _world.world().size
        self.dp_world_size = self.world_size // config.settings.tensor_parallel

        self._config, self._hooks, self._rules = config, hooks, rules
        self._reports = Reports(config.settings, monitor)
        self._train_state = hooks.engine.state  # It stays readable after destroy().
        self._phase = _Phase.IDLE
        self._syncs = True
        self._loss_was_scaled = False
        self.optimizer = None if rules is None else EngineOptimizer(rules, self, shard_again)
        self._announce()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            advice = "use the methods that docs/python.md lists, or read the setting from engine.config"
            raise no_attribute(f"the engine, like its {type(self.module).__name__},", name, advice) from error

    @property
    def _native(self) -> _native.Engine:
        return self._hooks.engine

    # Training

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if self._config.casts_inputs:
            inputs = tuple(x.half() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)
        try:
            with self._reports.timing("forward"), self._autocast():
                return self.module(*inputs, **options)
        except KeyboardInterrupt:  # For this, torch does not call the hooks that leave units.
            self._native.abandon()
            raise

    def _autocast(self) -> Any:
        """Only the config enables autocast for the model. One that the caller has opened is turned off."""
        return torch.autocast(
            self.device.type, self._config.autocast, enabled=self._config.autocast is not None
        )

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """Calls the model's. At stage 3 every rank must call it, and runs until the last has finished."""
        base = getattr(self.module, "get_base_model", lambda: self.module)()
        if self._native.releases_weights and "synced_gpus" in inspect.signature(base.generate).parameters:
            options.setdefault("synced_gpus", self.world_size > 1)
        with self._autocast():
            return self.module.generate(*inputs, **options)

    def _announce(self) -> None:
        """Prepares the native engine for the next backward, which may be of a loss that is not divided."""
        self._hooks.accumulation = 0 if self._rules is None else self._train_state.grad_accum
        expect_loss()
        self._native.set_last_micro_batch(self._syncs and self.is_gradient_accumulation_boundary())

    def scale(self, loss: torch.Tensor, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Returns the tensor to call backward on: the loss times the loss scale, over the accumulation."""
        if self._rules is None or self.optimizer is None:
            raise InputError(
                "this engine has no optimizer; pass one to initialize, or name one in the config"
            )
        self._loss_was_scaled = True
        self.optimizer.before_backward()
        if self._config.settings.speculates and self.is_gradient_accumulation_boundary():
            self._native.expect(self._rules.now())
        loss_scale, accumulation = self._native.loss_scale, self._train_state.grad_accum
        if loss_scale == 1 and accumulation == 1:
            return loss
        scaled = loss.float() * (loss_scale / (accumulation if scale_wrt_gas else 1))
        if scaled.requires_grad:
            mark_scaled(scaled, accumulation, loss_scale)  # Without scale_wrt_gas, the caller has divided.
        return scaled

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        roots = [self.scale(loss, scale_wrt_gas), *self._hooks.untied_tokens]
        seeds = [None, *map(torch.empty_like, self._hooks.untied_tokens)]
        if not retain_graph:
            self._hooks.untied_tokens.clear()
        # With a thread for each device, nodes would run in no fixed order, and so would the collectives.
        with self._reports.timing("backward"), torch.autograd.set_multithreading_enabled(False):
            try:
                # The averaging is done below, since the loss may not go through the model.
                with replacing(self._hooks, after_backward=lambda: None):
                    torch.autograd.backward(roots, seeds, retain_graph)
            finally:  # A backward that fails runs no callback.
                expect_loss()
            self._native.collect_gradients()
            if self.optimizer is not None:
                self.optimizer.average_untrained_gradients()
        accumulation = self._train_state.grad_accum
        share = loss / accumulation if scale_wrt_gas and accumulation > 1 else loss
        self._reports.note_loss(share)
        return share

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates the weights at accumulation boundaries."""
        if self.optimizer is None or not self._syncs:
            raise InputError("cannot step " + ("without an optimizer" if self._syncs else "inside no_sync()"))
        went_first = self._phase is _Phase.OPTIMIZER_STEPPED
        if self.is_gradient_accumulation_boundary():
            loss_scale = self._native.loss_scale
            with replacing(self, _phase=_Phase.STEPPING_AFTER_OPTIMIZER if went_first else _Phase.STEPPING):
                self.optimizer.step()
            self._phase = _Phase.IDLE
            self._train_state.count_micro_batch(True)
            self._end_step(lr_kwargs or {}, loss_scale)
        else:
            self._native.end_micro_batch()
            self._phase = _Phase.IDLE if went_first else _Phase.ACCUMULATING
            self._train_state.count_micro_batch(False)
        self._announce()

    def _begin_update(self, trained: Iterable[nn.Parameter]) -> bool:
        """Returns False if the update would only repeat one that the other kind of step() has just made."""
        is_due = self._phase in (_Phase.ACCUMULATING, _Phase.STEPPING)
        if not is_due and all(parameter.grad is None for parameter in trained):
            return False
        if self._config.settings.scales_loss and not self._loss_was_scaled:
            raise InputError(
                "fp16 needs a scaled loss: call engine.backward(loss), or engine.scale(loss).backward()"
            )
        return True

    def _note_update(self) -> None:
        """The optimizer calls this after each update, whichever step() asked for it."""
        self._hooks.untied_tokens.clear()
        self._loss_was_scaled = False
        if self._phase in (_Phase.STEPPING, _Phase.STEPPING_AFTER_OPTIMIZER):
            self._train_state.warn_if_non_finite(f"step {self.global_steps + 1}")
        else:
            self._phase = _Phase.OPTIMIZER_STEPPED
            self._train_state.warn_if_non_finite("a step")
            self._train_state.refuse_endless_skips()

    def _end_step(self, lr_kwargs: dict[str, Any], loss_scale: float) -> None:
        if self.was_step_applied() and self.lr_scheduler is not None:
            was_learning = any(self.get_lr())
            self.lr_scheduler.step(**lr_kwargs)
            # Once the schedule has ended, no later step would apply what ZenFlow has left pending.
            is_last = self.global_steps == getattr(self.lr_scheduler, "total_num_steps", None)
            if self._native.has_pending_updates and (is_last or (was_learning and not any(self.get_lr()))):
                self.apply_pending_updates()
        self._reports.end_step(
            self.global_steps, self.skipped_steps, self.global_samples, self.get_lr(), loss_scale
        )
        self._train_state.refuse_endless_skips()

    def apply_pending_updates(self) -> None:
        """Collective. Ends ZenFlow's interval now, so that the model's own tensors have every update."""
        self._native.apply_pending_updates()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """After a backward, drops all that has accumulated. After step(), there is nothing for it to drop."""
        # The optimizer may have parameters that the model lacks, such as a loss's temperature.
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        optimized = (parameter for group in groups for parameter in group["params"])
        for parameter in dict.fromkeys([*self.module.parameters(), *optimized]):
            if set_to_none:
                parameter.grad = None
            elif (gradient := parameter.grad) is not None:
                (gradient.detach_() if gradient.grad_fn else gradient.requires_grad_(False)).zero_()

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._train_state.is_accumulation_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._train_state.forced_boundary = bool(is_boundary)
        self._announce()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        if self.zero_optimization_stage() >= 2:
            raise InputError(
                "no_sync() needs ZeRO stage 0 or 1, since later stages keep no whole gradients; remove it"
            )
        before, self._syncs = self._syncs, False
        self._announce()
        try:
            yield
        finally:
            self._syncs = before
            self._announce()

    # Checkpoints. Every rank calls these.

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        checkpoints.save(
            self, Path(save_dir), name, client_state or {}, save_latest, not exclude_frozen_parameters
        )
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Opens Shoal's checkpoints and DeepSpeed's, whichever layout saved them."""
        if custom_load_fn is not None:
            raise NotImplementedError(
                "Shoal has no custom_load_fn; load, then use utils.safe_set_full_fp32_param"
            )
        if tag is None and (tag := _stored_weights.latest_tag(Path(load_dir))) is None:
            _native.log(
                f"warning: nothing is loaded, since there is no {Path(load_dir, 'latest')}; pass a tag"
            )
            return None, None
        folder = Path(load_dir, str(tag))
        found = checkpoints.load(
            self, folder, load_module_strict, load_optimizer_states and not load_module_only
        )
        if not load_module_only:
            self._train_state.resume(*found["counters"])
            self._announce()
            if (
                load_lr_scheduler_states
                and self.lr_scheduler is not None
                and found["lr_scheduler"] is not None
            ):
                self.lr_scheduler.load_state_dict(found["lr_scheduler"])
        return str(folder), found["client_state"]

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if self.zero_optimization_stage() == 3 and not self.zero_gather_16bit_weights_on_model_save():
            _native.log(
                "warning: the model is not saved, since stage3_gather_16bit_weights_on_model_save is off"
            )
            return False
        checkpoints.save_whole_state(self, Path(save_dir) / save_filename, exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        state = checkpoints.whole_state(self, exclude_frozen_parameters)
        if state is not None and self._native.releases_weights:
            consolidated.register(self.module, self._native, state)
        return state

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's state dict. At stage 3 its weights can be read only inside GatheredParameters."""
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    # Settings and progress

    def train_batch_size(self) -> int:
        return self._train_state.batch_size()

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._train_state.micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._train_state.grad_accum

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._train_state.micro_batch, self._train_state.grad_accum

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation."""
        rows = self._train_state.micro_batch * self.dp_world_size
        if train_batch_size < rows or train_batch_size % rows != 0:
            raise InputError(
                f"a batch of {train_batch_size} is not a multiple of micro-batch x ranks, which is {rows}"
            )
        self._train_state.grad_accum = train_batch_size // rows
        self._announce()

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._train_state.micro_batch = micro_batch_size

    def gradient_clipping(self) -> float:
        return self._config.settings.max_grad_norm

    def zero_optimization_stage(self) -> int:
        return self._config.settings.zero_stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.gathers_on_save

    def autotp_size(self) -> int:
        return self._config.settings.tensor_parallel

    def fp16_enabled(self) -> bool:
        return self._config.settings.dtype == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._config.settings.dtype == "bf16"

    def steps_per_print(self) -> int | None:
        return self._config.settings.steps_per_print or None

    def get_lr(self) -> list[float]:
        return [] if self.optimizer is None else [float(group["lr"]) for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        """The last step's gradient norm, before clipping."""
        return self._train_state.gradient_norm

    def was_step_applied(self) -> bool:
        return self._train_state.applied

    # The rest

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        if data_sampler is None and route != "train":
            data_sampler = torch.utils.data.SequentialSampler(dataset)
        return DeepSpeedDataLoader(
            dataset,
            batch_size or self._train_state.micro_batch,
            self.get_data_parallel_rank(),
            self.dp_world_size,
            data_sampler,
            collate_fn=collate_fn,
            pin_memory=pin_memory and self.device.type != "cpu",
            num_workers=num_local_io_workers or 0,
            drop_last=self._config.drop_last,
        )

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:
        """Compiles the model with torch.compile. Its graph breaks where a unit is entered or left."""
        self._hooks.hide_from_compiler()
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def empty_partition_cache(self) -> None:
        self._native.release_weights()

    def destroy(self) -> None:
        """Frees the gradients and optimizer state. At stage 3 it is collective, and weights stay sharded."""
        if self.optimizer is not None:
            self.optimizer.release(keep_state=False)
        if not self._hooks.is_closed:  # Otherwise the model may have a newer engine.
            _kernels.uninstall(self.module)
        self._hooks.close()
