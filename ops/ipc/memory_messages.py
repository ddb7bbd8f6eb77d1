"""What a rank asks of the memory that its agent keeps for it, on a socket of their own."""

from msgspec import Struct

from .messages import Address, Held, Position


class Lease(Struct, frozen=True):
    """Tells the agent which older buffers it may free."""

    # The term and generation of the rank's first plan, which all ranks that started with it share.
    start: tuple[int, int]
    # The newest state that is known to be whole in memory.
    keep: Position | None


class Reserve(Struct, frozen=True, tag=True):
    """Is answered by Buffer or Refused. A salvage that the node has already is refused too."""

    held: Held
    size: int
    lease: Lease


class Seal(Struct, frozen=True, tag=True):
    """The rank has filled the buffer. It is answered by Sealed, once the copy has been made too."""

    buffer: int
    held: Held
    index: bytes
    lease: Lease
    copy_to: Address | None = None


class Release(Struct, frozen=True, tag=True):
    """It has no answer."""

    lease: Lease


class Sync(Struct, frozen=True, tag=True):
    """Is answered by itself, once all earlier requests have been read."""


class Read(Struct, frozen=True, tag=True):
    """Is answered by Refused, or by Buffer or Index. The agent fetches a shard that it does not hold."""

    held: Held
    holders: tuple[Address, ...]
    index_only: bool


class Buffer(Struct, frozen=True, tag=True):
    """It comes with its file descriptor."""

    number: int


class Index(Struct, frozen=True, tag=True):
    data: bytes


class Sealed(Struct, frozen=True, tag=True):
    # The processor time that the agents have spent on it.
    seconds: float = 0


class Refused(Struct, frozen=True, tag=True):
    reason: str


Request = Reserve | Seal | Release | Sync | Read
Reply = Sync | Buffer | Index | Sealed | Refused
