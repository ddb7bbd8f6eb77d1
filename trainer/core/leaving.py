"""Distinguishes `break` from an exception in a loop's body. A generator sees GeneratorExit for both."""

import dis
import inspect
from types import FrameType

# `break` and `return` drop the iterator with one of these, and neither can raise an exception.
_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")


def left_on_purpose(frame: FrameType | None) -> bool:
    """`frame` is the caller of the generator that is being closed."""
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS_ITERATOR:
            return True
        # A wrapper such as tqdm is a generator that is itself being closed, so ask its caller.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back
    return False
