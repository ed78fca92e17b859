"""The collectives that sharding infers, hardware prices and traces carry."""

from enum import IntEnum


class Collective(IntEnum):
    """The values are those of Chakra's `comm_type`."""

    ALL_REDUCE = 0
    REDUCE = 1
    ALL_GATHER = 2
    GATHER = 3
    SCATTER = 4
    BROADCAST = 5
    ALL_TO_ALL = 6
    REDUCE_SCATTER = 7
    REDUCE_SCATTER_BLOCK = 8
    BARRIER = 9

    @property
    def label(self) -> str:
        return self.name.lower()

    def ring_steps(self, members: int) -> int:
        return (members - 1) * (2 if self is Collective.ALL_REDUCE else 1)

    def message_bytes(self, input_bytes: int, members: int) -> int:
        """What a member sends in one ring step, rounded up so that no message is empty."""
        return input_bytes if self is Collective.ALL_GATHER else -(-input_bytes // members)
