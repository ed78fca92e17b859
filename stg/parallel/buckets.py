"""Gradients gathered into the buckets that data parallelism reduces, as Megatron lays them out."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stg.units import round_up

PARAMETER_ALIGNMENT = 64
BUCKET_ALIGNMENT = 128


@dataclass(frozen=True)
class Gradient:
    elements: int
    layer: str  # complete once this layer's backward pass has run
    alone: bool = False  # a tied weight, which two stages must cut at the same places


@dataclass(frozen=True)
class Bucket:
    elements: int
    layer: str  # the layer that completes it


def fill_buckets(gradients: Iterable[Gradient], limit: int | None, shards: int | None) -> list[Bucket]:
    """`gradients` come in the order in which backward completes them.

    A bucket closes once it holds `limit` elements. With a sharded optimizer, padding lets it be cut into
    `shards` equal parts.
    """
    buckets: list[Bucket] = []
    filled, layer = 0, ""

    def close() -> None:
        nonlocal filled
        if filled:
            buckets.append(Bucket(round_up(filled, math.lcm(shards, BUCKET_ALIGNMENT) if shards else 1), layer))
        filled = 0

    for gradient in gradients:
        alone = gradient.alone and shards is not None
        if alone:
            close()
        filled = round_up(filled, PARAMETER_ALIGNMENT if shards else 1) + gradient.elements
        layer = gradient.layer
        if alone or (limit is not None and filled >= limit):
            close()
    close()
    return buckets
