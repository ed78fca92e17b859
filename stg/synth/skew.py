"""Uneven routing: some ranks' experts get more tokens, and the all-to-alls become sends and receives.

Popularity follows Zipf's law. The seed deals the experts out to the ranks once, and then gives each layer its own
order of the ranks' loads. Every rank's tokens, in every microbatch, follow the same shares.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from stg.collectives import Collective
from stg.hardware.network_cost import message_ns
from stg.hashing import mix
from stg.model.graph import SLOTS, Block
from stg.model.model import Layer
from stg.parallel.steps import Reshard
from stg.synth.links import expert_peer_slot, pair_span
from stg.synth.meanings import Exchange
from stg.synth.pieces import Blocks, LoweredBlock, LoweredLayers, lower_block
from stg.synth.setup import Setup
from stg.trace.template import Ints, Kind, Template, Work, ints

# Keeps these messages apart from those of a context-parallel ring between the same two ranks.
EXCHANGE_TAG = 1


def _shuffled(count: int, seed: int, draw: int) -> Ints:
    return ints(np.argsort(mix(np.full(count, seed), np.full(count, draw), np.arange(count))))


def rank_loads(setup: Setup) -> Ints:
    """For each rank along ep, the tokens that its average expert gets from one rank. They add up as even ones do."""
    job, ep, experts = setup.request.job, setup.strategy.ep, setup.dims[str(setup.model.sharding.experts)]
    shares = np.arange(1.0, experts + 1) ** -job.routing_skew
    # No token goes to an expert twice, so the most popular fill up and the others take the rest.
    most = 1 / setup.model.top_k
    for full in range(experts):
        shares[full:] *= (1 - full * most) / shares[full:].sum()
        if shares[full] <= most:
            break
        shares[full] = most
    held = shares[_shuffled(experts, job.seed, 0)].reshape(ep, -1).sum(axis=1)
    # Every rank keeps at least one token, since ASTRA-sim cannot run an empty kernel.
    bounds = np.rint(np.cumsum(held) / held.sum() * ep * (setup.even_load - 1))
    return 1 + ints(np.diff(bounds, prepend=0))


def _is_exchange(work: Work) -> bool:
    return isinstance(work.meaning, Reshard) and (work.collective, work.stream) == (Collective.ALL_TO_ALL, "ep")


class Skew:
    def __init__(self, setup: Setup, blocks: Blocks) -> None:
        self.setup, self.blocks = setup, blocks
        ep = setup.strategy.ep
        # With room for every token, as in a proof, all loads are that room.
        loads = np.full(ep, setup.even_load) if setup.room else rank_loads(setup)
        self.loads = {
            layer.name: tuple(loads[_shuffled(ep, setup.request.job.seed, number)].tolist())
            for number, layer in enumerate(setup.model.layers, 1)
            if any(SLOTS in op.dims for op in layer.block.ops)
        }
        self.views: list[LoweredLayers] = [partial(self._lowered, position=position) for position in range(ep)]
        self._by_load: dict[tuple[Block, int], LoweredBlock] = {}
        self._by_layer: dict[tuple[str, int], LoweredBlock] = {}
        self._offsets = setup.mesh.offsets(["ep"])
        # Tokens cross one tier at a time, unless the job keeps its groups whole.
        tiers = setup.placement.coordinates(self._offsets).T
        tiered = setup.request.job.collectives == "tiered"
        self._extents = [len(set(places)) for places in tiers.tolist() if any(places)] if tiered else [ep]

    def as_busiest(self) -> Setup:
        """Even routing in which every rank has the busiest one's load. Each exchange waits for that one anyway."""
        most = max(map(max, self.loads.values()))
        return replace(self.setup, room=Fraction(most, self.setup.even_load))

    def distinct_nodes(self, even_nodes: int) -> int:
        blocks = (self.blocks[layer.block] for layer in self.setup.model.layers)
        works = (
            work for block in blocks for kind in ("forward", "backward") for work in block.pieces[kind].template.works
        )
        messages = sum(map(_is_exchange, works)) * 2 * sum(extent - 1 for extent in self._extents)
        return self.setup.strategy.ep * (even_nodes + self.setup.microbatches * messages)

    def _lowered(self, layer: Layer, position: int) -> LoweredBlock:
        """Its all-to-alls are still single nodes, which carry the layer's loads."""
        loads = self.loads.get(layer.name)
        if loads is None:
            return self.blocks[layer.block]
        if (layer.name, position) not in self._by_layer:
            key = (layer.block, loads[position])
            if key not in self._by_load:
                self._by_load[key] = lower_block(replace(self.setup, load=loads[position]), layer.block)
            lowered = self._by_load[key]
            pieces = {kind: replace(one, template=_marked(one.template, loads)) for kind, one in lowered.pieces.items()}
            self._by_layer[layer.name, position] = replace(lowered, pieces=pieces)
        return self._by_layer[layer.name, position]

    def as_messages(self, template: Template, position: int) -> Template:
        works = enumerate(template.works)
        return template.expanded(
            {n: list(self._messages(w, position)) for n, w in works if isinstance(w.meaning, Exchange)}
        )

    def _messages(self, work: Work, position: int) -> Iterator[tuple[Work, int]]:
        """Tier by tier, each rank sends in step k to the k-th next along that tier."""
        exchange = work.meaning
        assert isinstance(exchange, Exchange)
        loads, outward = ints(exchange.loads), ("ep", SLOTS) in exchange.reshard.source.layout.cuts
        token_bytes = work.size_bytes // int(loads.sum() if outward else len(loads) * loads[position])
        node = partial(self._message, work, position)
        for tier, extent in enumerate(self._extents):
            stride = math.prod(self._extents[:tier])
            # A message holds what has gathered over the earlier tiers, for all positions along the later ones.
            grid, inner = loads.reshape(-1, extent, stride), position % stride
            later = math.prod(self._extents[tier + 1 :])
            line = (
                stride * grid[:, :, inner].sum(axis=0)
                if outward
                else later * grid[position // stride // extent].sum(axis=1)
            )
            sizes, own, busiest = (token_bytes * line).tolist(), position // stride % extent, int(line.argmax())
            peers = [position + (place - own) * stride for place in range(extent)]
            for step in range(1, extent):
                target, source = (own + step) % extent, (own - step) % extent
                label = f"tier{tier}.step{step}" if len(self._extents) > 1 else f"step{step}"
                # In ASTRA-sim a receiver's link is never full, so the busiest one calls for each message in turn.
                if outward and own == busiest:
                    yield node(f"{label}.ready", Kind.SEND, peers[source], 1)
                if outward and target == busiest:
                    yield node(f"{label}.ready", Kind.RECV, peers[target], 1)
                yield node(label, Kind.SEND, peers[target], sizes[target if outward else own])
                yield node(label, Kind.RECV, peers[source], sizes[own if outward else source])

    def _message(
        self, whole: Work, position: int, label: str, kind: Kind, peer: int, size_bytes: int
    ) -> tuple[Work, int]:
        setup = self.setup
        work = Work(
            f"{whole.name}.{label}.{kind.name.lower()}",
            kind,
            "ep",
            size_bytes,
            slot=expert_peer_slot(setup, peer),
            meaning=whole.meaning,
        )
        pair = pair_span(setup.placement, int(self._offsets[position]), int(self._offsets[peer]))
        return work, message_ns(setup.placement, pair, size_bytes)


def _marked(template: Template, loads: tuple[int, ...]) -> Template:
    exchanges = {n: work.meaning for n, work in enumerate(template.works) if _is_exchange(work)}
    changes = {
        n: {"meaning": Exchange(reshard, loads)} for n, reshard in exchanges.items() if isinstance(reshard, Reshard)
    }
    return replace(template.with_works(changes), tag=EXCHANGE_TAG * ints(np.isin(template.work, list(changes))))
