"""Runs a trace, one rank of each class, and gives the time at which every node starts and ends."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush
from typing import Protocol

import numpy as np

from stg.sim.classes import Classes, Wiring, find_classes, wire
from stg.trace.template import Ints, Kind, Template, Work, ints
from stg.trace.trace import Trace

NO_UNIT = -1
NEVER = -1


class Rules(Protocol):
    """What a machine does with a trace."""

    def units(self, template: Template) -> Ints:
        """The unit that each node holds while it runs, or NO_UNIT. Ready nodes take a free unit in order."""

    def durations_ns(self, template: Template) -> Ints:
        """For each node; those of nodes that involve other ranks are passed on to the methods below."""

    def separation(self, sources: Ints, targets: Ints) -> Ints:
        """For pairs of ranks, numbers that are equal wherever a message between them costs the same."""

    def message_ns(self, source: int, target: int, size_bytes: int, duration_ns: int) -> int: ...

    def collective_ends_ns(
        self, work: Work, duration_ns: int, members: Ints, arrivals_ns: list[int], party_of_member: Ints
    ) -> Sequence[int]:
        """When each party leaves, from when each came. A party stands for the members that are alike."""


@dataclass(frozen=True, eq=False)
class Timeline:
    template: Template
    start_ns: Ints
    finish_ns: Ints  # both are NEVER for a node that did not get that far


@dataclass(frozen=True, eq=False)
class Run:
    class_of_rank: Ints
    timelines: tuple[Timeline, ...]  # one for each class

    @cached_property
    def time_ns(self) -> int:
        return max(int(timeline.finish_ns.max(initial=0)) for timeline in self.timelines)

    @property
    def finished(self) -> bool:
        return all((timeline.finish_ns != NEVER).all() for timeline in self.timelines)


def run_trace(trace: Trace, rules: Rules) -> Run:
    wiring = wire(trace)
    return _Engine(trace, wiring, find_classes(trace, wiring, rules.separation), rules).run()


class _Program:
    """A template as plain lists, which Python indexes several times faster than arrays."""

    def __init__(self, template: Template, rules: Rules) -> None:
        self.template = template
        self.works = [template.works[number] for number in template.work.tolist()]
        self.tags: list[int] = template.tag.tolist()
        self.units: list[int] = rules.units(template).tolist()
        self.durations: list[int] = rules.durations_ns(template).tolist()
        self.local: list[bool] = (template.column("slot") < 0).tolist()
        self.waits: list[int] = np.bincount(template.after, minlength=len(template)).tolist()
        followers = template.after[np.argsort(template.before, kind="stable")].tolist()
        ends = np.cumsum(np.bincount(template.before, minlength=len(template))).tolist()
        self.followers: list[list[int]] = [followers[a:b] for a, b in zip([0, *ends], ends, strict=False)]


class _Actor:
    """The rank that stands for a class."""

    def __init__(self, rank: int, program: _Program) -> None:
        self.rank, self.program = rank, program
        self.waits = program.waits.copy()
        self.starts = [NEVER] * len(self.waits)
        self.finishes = [NEVER] * len(self.waits)
        self.busy: set[int] = set()
        self.queues: dict[int, list[int]] = defaultdict(list)
        self.channels: list[tuple[_Channel, int]] = []  # by group slot: the channel, and this party in it
        self.joined: list[int] = []  # by group slot: how many collectives this rank has entered
        self.peers: list[tuple[int, _Actor, int]] = []  # by peer slot: its rank, its actor, our slot there
        # By (peer slot, tag, bytes): when messages that nobody asked for yet arrive, and the open receives.
        self.inbox: dict[tuple[int, int, int], deque[int]] = defaultdict(deque)
        self.receives: dict[tuple[int, int, int], deque[int]] = defaultdict(deque)


class _Channel:
    """The group that stands for a class of groups. Its members pair their collectives by count."""

    def __init__(self, members: Ints, seats: Ints) -> None:
        self.members = members
        distinct, self.party_of_member = np.unique(seats, return_inverse=True)
        self.parties = {seat: party for party, seat in enumerate(distinct.tolist())}
        self.open: dict[int, dict[int, tuple[_Actor, int]]] = defaultdict(dict)


class _Engine:
    def __init__(self, trace: Trace, wiring: Wiring, classes: Classes, rules: Rules) -> None:
        self.rules, self.wiring, self.classes = rules, wiring, classes
        programs = [_Program(cohort.template, rules) for cohort in trace.cohorts]
        cohort_of_rank = np.zeros(trace.ranks, np.int64)
        for number, cohort in enumerate(trace.cohorts):
            cohort_of_rank[cohort.ranks] = number
        ranks = np.unique(classes.of_rank, return_index=True)[1].tolist()
        self.actors = [_Actor(rank, programs[cohort_of_rank[rank]]) for rank in ranks]
        self.events: list[tuple[int, int, _Actor, int]] = []
        self.scheduled = 0
        self.connect()

    def connect(self) -> None:
        wiring, of_rank = self.wiring, self.classes.of_rank
        groups, peers = wiring.group_slots, wiring.peer_slots
        channels: dict[int, _Channel] = {}
        for number, actor in enumerate(self.actors):
            own = slice(*np.searchsorted(groups.rank, [actor.rank, actor.rank + 1]))
            for slot, group in enumerate(np.searchsorted(wiring.group_ids, groups.value[own])):
                key = int(self.classes.of_group[group])
                if key not in channels:
                    seats = slice(*wiring.group_starts[group : group + 2])
                    members = wiring.members[seats]
                    channels[key] = _Channel(members, (of_rank[members] << 32) + wiring.member_slot[seats])
                actor.channels.append((channels[key], channels[key].parties[(number << 32) + slot]))
            actor.joined = [0] * len(actor.channels)
            own = slice(*np.searchsorted(peers.rank, [actor.rank, actor.rank + 1]))
            for peer, facing in zip(peers.value[own].tolist(), wiring.facing_slot[own].tolist(), strict=True):
                actor.peers.append((peer, self.actors[of_rank[peer]], facing))

    def run(self) -> Run:
        for actor in self.actors:
            self.release(actor, actor.program.template.entries, 0)
        events = self.events
        while events:
            now, _, actor, node = heappop(events)
            actor.finishes[node] = now
            program, waits = actor.program, actor.waits
            ready = []
            for follower in program.followers[node]:
                waits[follower] -= 1
                if not waits[follower]:
                    ready.append(follower)
            unit = program.units[node]
            if unit != NO_UNIT:
                actor.busy.discard(unit)
                if actor.queues[unit]:
                    ready.append(heappop(actor.queues[unit]))
                    ready.sort()
            self.release(actor, ready, now)
        timelines = (Timeline(a.program.template, ints(a.starts), ints(a.finishes)) for a in self.actors)
        return Run(self.classes.of_rank, tuple(timelines))

    def release(self, actor: _Actor, nodes: list[int], now: int) -> None:
        """Start these nodes, which are in order, or queue them behind their unit."""
        program = actor.program
        for node in nodes:
            unit = program.units[node]
            if unit != NO_UNIT:
                if unit in actor.busy:
                    heappush(actor.queues[unit], node)
                    continue
                actor.busy.add(unit)
            actor.starts[node] = now
            if program.local[node]:
                self.end(actor, node, now + program.durations[node])
            elif (work := program.works[node]).kind is Kind.COLLECTIVE:
                self.join(actor, node, work)
            elif work.kind is Kind.SEND:
                self.send(actor, node, work, now)
            else:
                self.receive(actor, node, work, now)

    def end(self, actor: _Actor, node: int, time_ns: int) -> None:
        self.scheduled += 1
        heappush(self.events, (time_ns, self.scheduled, actor, node))

    def send(self, actor: _Actor, node: int, work: Work, now: int) -> None:
        """A send ends when its message arrives, whether or not the receive was posted."""
        rank, peer, facing = actor.peers[work.slot]
        arrival = now + self.rules.message_ns(actor.rank, rank, work.size_bytes, actor.program.durations[node])
        self.end(actor, node, arrival)
        key = (facing, actor.program.tags[node], work.size_bytes)
        if peer.receives.get(key):
            self.end(peer, peer.receives[key].popleft(), arrival)
        else:
            peer.inbox[key].append(arrival)

    def receive(self, actor: _Actor, node: int, work: Work, now: int) -> None:
        key = (work.slot, actor.program.tags[node], work.size_bytes)
        if actor.inbox.get(key):
            self.end(actor, node, max(now, actor.inbox[key].popleft()))
        else:
            actor.receives[key].append(node)

    def join(self, actor: _Actor, node: int, work: Work) -> None:
        channel, party = actor.channels[work.slot]
        count = actor.joined[work.slot]
        actor.joined[work.slot] += 1
        present = channel.open[count]
        present[party] = (actor, node)
        if len(present) < len(channel.parties):
            return
        parties = [present[party] for party in range(len(present))]
        for other, other_node in parties:
            theirs = other.program.works[other_node]
            if theirs.collective is not work.collective or theirs.size_bytes != work.size_bytes:
                return  # members that disagree wait for ever
        del channel.open[count]
        arrivals = [other.starts[other_node] for other, other_node in parties]
        duration = max(other.program.durations[other_node] for other, other_node in parties)
        ends = self.rules.collective_ends_ns(work, duration, channel.members, arrivals, channel.party_of_member)
        for (other, other_node), end in zip(parties, ends, strict=True):
            self.end(other, other_node, end)
