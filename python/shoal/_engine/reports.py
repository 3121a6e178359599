"""What an engine prints and sends to its monitors."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from shoal import _native, _world


class Reports:
    def __init__(self, settings: _native.Settings, monitor: Any) -> None:
        self._settings, self._monitor = settings, monitor
        self._seconds: dict[str, float] = defaultdict(float)
        self._losses: list[torch.Tensor] = []

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[phase] += self._now() - start

    def _now(self) -> float:
        if self._settings.wall_clock_breakdown and _world.device().type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def note_loss(self, loss: torch.Tensor) -> None:
        """Records one micro-batch's share of the step's loss."""
        if self._monitor.enabled:
            self._losses.append(loss.detach().float())

    def end_step(self, steps: int, skipped: int, samples: int, rates: list[float], loss_scale: float) -> None:
        values = {"lr": rates[0]}
        if self._losses:
            values["train_loss"] = float(sum(self._losses))
        if self._settings.scales_loss:
            values["loss_scale"] = loss_scale
        if self._settings.wall_clock_breakdown:
            times = {phase: 1000 * seconds for phase, seconds in self._seconds.items()}
            _native.log("time (ms): " + ", ".join(f"{phase} {value:.1f}" for phase, value in times.items()))
            values |= {f"elapsed_time_ms_{phase}": value for phase, value in times.items()}
        self._losses.clear()
        self._seconds.clear()
        if self._monitor.enabled:
            self._monitor.write_events(
                [(f"Train/Samples/{name}", value, samples) for name, value in values.items()]
            )
        if self._settings.steps_per_print and steps % self._settings.steps_per_print == 0:
            _native.log(f"step={steps}, skipped={skipped}, lr={rates}")
