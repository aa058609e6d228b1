"""The training batch of any step, as a function of the seed and the step's index."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.data.dataset import Data
from feint.devices import move_to_device
from feint.distributed import DistributedContext
from feint.rng import create_generator
from feint.training.augmentation import Augmentation
from feint.training.sampling import Sampling

# Enough to cover nearly every variant under flips, at 8 bytes per image and epoch.
MAX_FINGERPRINTED_EPOCHS = 16


@dataclass
class BatchLoader:
    """Draws `indices` of `data` in each epoch, in full batches, which the processes divide among them."""

    data: Data
    indices: Tensor
    batch_size: int
    seed: int
    device: torch.device
    sampling: Sampling = field(default_factory=Sampling)
    distributed: DistributedContext = field(default_factory=DistributedContext)
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        self.batch_size, world_size = min(self.batch_size, len(self.indices)), self.distributed.world_size
        local_size = max(math.ceil(self.batch_size / world_size), min(2, self.batch_size))  # 2 for BatchNorm
        self._offsets = self.distributed.select_local(torch.arange(local_size * world_size)) % self.batch_size
        self._epoch, self._order = -1, self.indices
        self._read_images = self.data.create_batch_reader(self.device)
        self.fingerprints = torch.empty(0, dtype=torch.long)  # of the augmented images

    def load_batch(self, step: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the images and labels of `step`, on the device. `generator` is for the augmentation."""
        assert self.data.labels is not None
        epoch, batch_index = divmod(step, len(self.indices) // self.batch_size)
        if epoch != self._epoch:
            self._start_epoch(epoch)
        indices = self._order[batch_index * self.batch_size + self._offsets]
        images = self.augmentation.augment_batch(self._read_images(indices), epoch, generator)
        return images, move_to_device(self.data.labels[indices], self.device)

    def _start_epoch(self, epoch: int) -> None:
        generator = create_generator(self.seed, epoch)
        self._epoch, self._order = epoch, self.sampling.draw_epoch(self.indices, generator)
        if self.sampling.is_augmented and epoch > 0:  # `data` is the first epoch's augmentation
            assert self.data.reload is not None
            augmented = self.data.reload(generator.initial_seed())
            self._read_images = augmented.create_batch_reader(self.device)
            if epoch < MAX_FINGERPRINTED_EPOCHS:
                self.fingerprints = torch.cat([self.fingerprints, augmented.compute_fingerprints()]).unique()
