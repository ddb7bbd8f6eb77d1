"""The clients of one store. A client looks for credentials only once, so new ones need a new client."""

import math
import threading
from collections.abc import Callable
from typing import Any

from ...ops import system

# A new client is slow to make, and may ask a credential server.
_RENEWAL_GAP_S = 1


class Clients:
    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make
        self._made: dict[frozenset[tuple[str, bool]], Any] = {}
        self._renewed_at = -math.inf
        self._lock = threading.Lock()

    def get(self, **options: bool) -> Any:
        """One client for each set of options, made when it is first needed."""
        with self._lock:
            if (key := frozenset(options.items())) not in self._made:
                self._made[key] = self._make(**options)
            return self._made[key]

    def renew(self) -> None:
        """Later requests look for credentials again. An old client closes once nothing uses it."""
        with self._lock:
            if system.now() - self._renewed_at >= _RENEWAL_GAP_S:
                self._made, self._renewed_at = {}, system.now()
