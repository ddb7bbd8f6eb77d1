"""Limits on stored numbers, checked as they are read, so that no date, sum or chart overflows later."""

from typing import Annotated

from msgspec import Meta

# A duration, or a Unix timestamp up to about the year 5000.
Seconds = Annotated[float, Meta(ge=-1e11, le=1e11)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
