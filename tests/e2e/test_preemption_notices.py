"""Each cloud's protocol, against a loopback server that keeps to what the cloud documents."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from outlast.daemon.health import notices
from rig.jobs import fault, saved_steps
from rig.waiting import wait_until


class Metadata(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.preempted = self.garbled = False
        self.token = "first"
        self.quiet_answers = 0

    def answer(self, method, path, headers):
        if self.garbled:
            return 200, "<html>"
        match method, path:
            case "PUT", "/latest/api/token" if headers["X-aws-ec2-metadata-token-ttl-seconds"]:
                return (200, self.token) if self.token else (403, "")
            case "GET", "/latest/meta-data/spot/instance-action":
                if headers["X-aws-ec2-metadata-token"] != self.token:
                    return 401, ""
                return self.either(
                    (404, ""), (200, '{"action": "terminate", "time": "2030-01-01T08:22:00Z"}')
                )
            case "GET", "/computeMetadata/v1/instance/preempted" if headers["Metadata-Flavor"] == "Google":
                return 200, self.either("FALSE", "TRUE")
            case "GET", "/metadata/instance/compute/name?api-version=2021-02-01&format=text" if headers[
                "Metadata"
            ]:
                return 200, "pool_1"
            case "GET", "/metadata/scheduledevents?api-version=2020-07-01" if headers["Metadata"] == "true":
                others = [("Preempt", "pool_11"), ("Freeze", "pool_1")]
                events = self.either(others, [*others, ("Preempt", "pool_1")])
                return 200, json.dumps(
                    {"Events": [{"EventType": kind, "Resources": [vm]} for kind, vm in events]}
                )
        return 400, ""

    def either(self, quiet, notice):
        if self.preempted:
            return notice
        self.quiet_answers += 1
        return quiet


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.answer(self.command, self.path, self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with Metadata() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("cloud", "token", "expected"),
    [
        ("aws", "second", "AWS will terminate this instance at 2030-01-01T08:22:00Z"),
        ("aws", None, "AWS will terminate this instance at 2030-01-01T08:22:00Z"),
        ("gcp", None, "Google Cloud has preempted this instance"),
        ("azure", None, "Azure will preempt this machine"),
    ],
)
def test_only_a_notice_for_this_machine_counts(metadata, monkeypatch, cloud, token, expected):
    monkeypatch.setattr(notices, "_ASK_EVERY_S", 0.01)
    received, warnings = queue.SimpleQueue(), queue.SimpleQueue()
    notices.watch_for_notice(cloud, metadata.endpoint, received.put, warnings.put)
    wait_until(lambda: metadata.quiet_answers >= 3, "some quiet answers")
    assert warnings.empty()

    metadata.garbled = True
    assert "will keep trying" in warnings.get(timeout=60)
    metadata.garbled, metadata.token, metadata.quiet_answers = False, token, 0
    wait_until(lambda: metadata.quiet_answers >= 3, "the watch to go on")
    assert received.empty()

    metadata.preempted = True
    assert received.get(timeout=60) == expected


def test_a_notice_saves_and_exits_75(node, metadata):
    flags = ["--preemption-notice=aws", f"--preemption-endpoint={metadata.endpoint.removeprefix('http://')}/"]
    job = node.run(*flags, faults=[fault("gate", 13)])
    job.wait_for_gate()
    metadata.preempted = True
    job.wait_for_event("stopping")
    job.open_gate(13)
    job.finish(75)
    (found,) = job.events("fault")
    assert found["cause"] == "preempted" and "AWS will terminate" in found["message"]
    assert saved_steps(job.url)[-1] == 13
