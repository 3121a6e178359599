"""The loader that initialize makes of `training_data`."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shoal._native import InputError


class DeepSpeedDataLoader:
    """This rank's micro-batches, shuffled anew for each pass unless a sampler is given."""

    def __init__(
        self, dataset: Any, batch_size: int, rank: int, ranks: int, data_sampler: Any = None, **options: Any
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise InputError(
                "training_data must have a length; for an IterableDataset, make the DataLoader yourself"
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self._shuffles = data_sampler is None
        self.data_sampler = DistributedSampler(dataset, ranks, rank) if self._shuffles else data_sampler
        self.dataloader = DataLoader(dataset, batch_size, sampler=self.data_sampler, **options)

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        yield from self.dataloader
        if self._shuffles:
            self.data_sampler.set_epoch(self.data_sampler.epoch + 1)
