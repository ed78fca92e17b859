"""A real GPU's rules: streams run side by side, and every node takes its own duration."""

from collections.abc import Sequence

import numpy as np

from stg.sim.engine import NO_UNIT
from stg.trace.template import Ints, Template, Work


class StreamRules:
    def units(self, template: Template) -> Ints:
        return np.full(len(template), NO_UNIT)  # the edges already keep each stream in order

    def durations_ns(self, template: Template) -> Ints:
        return template.duration_ns

    def separation(self, sources: Ints, targets: Ints) -> Ints:
        return np.zeros(len(sources), np.int64)

    def message_ns(self, source: int, target: int, size_bytes: int, duration_ns: int) -> int:
        return duration_ns

    def collective_ends_ns(
        self, work: Work, duration_ns: int, members: Ints, arrivals_ns: list[int], party_of_member: Ints
    ) -> Sequence[int]:
        return [max(arrivals_ns) + duration_ns] * len(arrivals_ns)
