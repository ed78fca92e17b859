"""Ranks as a grid of named axes."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Mesh:
    """Axes go fastest first. Megatron's order is tp, dp, pp: rank = (pp * dp_size + dp) * tp_size + tp."""

    axes: tuple[tuple[str, int], ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.axes)

    @property
    def ranks(self) -> int:
        return self.size(self.names)

    def size(self, names: Collection[str]) -> int:
        return math.prod(size for name, size in self.axes if name in names)

    def stride(self, axis: str) -> int:
        return self.size(self.names[: self.names.index(axis)])

    def coordinate(self, axis: str, ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        return ranks // self.stride(axis) % self.size([axis])

    def offsets(self, names: Collection[str]) -> NDArray[np.int64]:
        """The group of rank 0 over these axes. Every other group is this one shifted."""
        offsets = np.zeros(1, np.int64)
        for name, size in self.axes:
            if name in names:
                offsets = np.add.outer(np.arange(size) * self.stride(name), offsets).ravel()
        return offsets

    def origin(self, names: Collection[str], ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        """The first member of each rank's group over these axes."""
        for name in names:
            ranks = ranks - self.coordinate(name, ranks) * self.stride(name)
        return ranks
