"""Polls a cloud's metadata service for notice that this machine is about to be preempted."""

import http.client
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from ...ops.background import run_detached

_ASK_EVERY_S = 1
_TIMEOUT_S = 2
_MAX_ANSWER_BYTES = 1024**2


class _Cloud(ABC):
    default_endpoint = "http://169.254.169.254"

    def __init__(self, endpoint: str | None) -> None:
        self.endpoint = endpoint or self.default_endpoint

    @abstractmethod
    def notice(self) -> str | None:
        """Raises OSError or ValueError if the service gives no usable answer."""

    def _ask(
        self, path: str, headers: dict[str, str], method: str = "GET", also: int = 200
    ) -> tuple[int, bytes]:
        # Not urllib, which would send the request to a proxy, and follow redirects.
        url = urlsplit(self.endpoint)
        connection = http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_S)
        try:
            connection.request(method, url.path + path, headers=headers)
            response = connection.getresponse()
            if response.status not in (200, also):
                raise ValueError(f"status {response.status} for {path.partition('?')[0]}")
            return response.status, response.read(_MAX_ANSWER_BYTES)
        except http.client.HTTPException as error:
            raise ValueError(repr(error)) from None
        finally:
            connection.close()


class _InstanceAction(msgspec.Struct):
    action: str
    time: str


class _Aws(_Cloud):
    _headers: dict[str, str] | None = None

    def notice(self) -> str | None:
        headers, self._headers = self._log_in() if self._headers is None else self._headers, None
        status, body = self._ask("/latest/meta-data/spot/instance-action", headers, also=404)
        self._headers = headers  # Kept only after a success, so an expired token is replaced.
        if status == 404:
            return None
        planned = msgspec.json.decode(body, type=_InstanceAction)
        return f"AWS will {planned.action} this instance at {planned.time}"

    def _log_in(self) -> dict[str, str]:
        try:
            _, token = self._ask(
                "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}, "PUT"
            )
        except (OSError, ValueError):
            return {}  # With a hop limit of 1 a container gets no token, so fall back to IMDSv1.
        return {"X-aws-ec2-metadata-token": token.decode().strip()}


class _Gcp(_Cloud):
    default_endpoint = "http://metadata.google.internal"

    def notice(self) -> str | None:
        _, body = self._ask("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if body.strip() not in (b"TRUE", b"FALSE"):
            raise ValueError("the answer is neither TRUE nor FALSE")
        return "Google Cloud has preempted this instance" if body.strip() == b"TRUE" else None


class _ScheduledEvent(msgspec.Struct, rename="pascal"):
    event_type: str
    resources: list[str]


class _ScheduledEvents(msgspec.Struct, rename="pascal"):
    events: list[_ScheduledEvent]


class _Azure(_Cloud):
    _name = ""

    def notice(self) -> str | None:
        headers = {"Metadata": "true"}
        if not self._name:
            _, body = self._ask("/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers)
            self._name = body.decode().strip().lower()
        _, body = self._ask("/metadata/scheduledevents?api-version=2020-07-01", headers)
        for event in msgspec.json.decode(body, type=_ScheduledEvents).events:
            # Each machine of a scale set is also shown the events of the others.
            if event.event_type in ("Preempt", "Terminate") and self._name in map(str.lower, event.resources):
                return f"Azure will {event.event_type.lower()} this machine"
        return None


CLOUDS: dict[str, Callable[[str | None], _Cloud]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


def watch_for_notice(
    cloud_name: str, endpoint: str | None, on_notice: Callable[[str], None], warn: Callable[[str], None]
) -> None:
    cloud = CLOUDS[cloud_name](endpoint)

    def watch() -> None:
        was_failing = False
        while True:
            try:
                if notice := cloud.notice():
                    return on_notice(notice)
                was_failing = False
            except Exception as error:
                if not was_failing:
                    warn(
                        f"cannot ask {cloud.endpoint} for a preemption notice, and will keep trying: {error}"
                    )
                was_failing = True
            time.sleep(_ASK_EVERY_S)

    run_detached(watch, warn)
