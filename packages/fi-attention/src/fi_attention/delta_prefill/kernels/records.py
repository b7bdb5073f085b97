"""What `prepare` leaves for the other kernels, so that they check no index. Both compilers read it.

With the state `S` at a chunk's start, the residuals `R = v + key_factor * (k S^T)` settle the rest:

    E      = inverse R
    output = query_factor * (q S^T) + scores E
    S      = decay * S + (state_factor * E)^T k

`inverse` is that of `I + A`, where `A[i, j]` is how much of token `j`'s residual token `i` finds in the state.
"""

from typing import Any, NamedTuple

PADDING = -1  # a slot that reads as zero, and is not written
# Logarithms of gates are summed in fixed point, so that a closed gate costs the others no precision. 64 fit in int32.
LOG_UNIT = 2.0**18


class Gates(NamedTuple):
    """Of one token and head, within its chunk."""

    log_decay: Any  # the bits of an int32
    decay: Any  # from the chunk's start
    strength: Any
    to_end: Any  # the decay from this token to the chunk's end


class Chunk(NamedTuple):
    first: Any
    count: Any
    checkpoint: Any  # the slot for the state after it


class Segment(NamedTuple):
    """A run of chunks of one sequence. An unused number has no tokens and no slots."""

    first: Any
    count: Any
    passed: Any  # tokens of its sequence before it
    first_chunk: Any
    read_slot: Any  # of the sequence's first state
    write_slot: Any
    is_spoiled: Any  # by a bad index
    has_next: Any
