"""Google's and Azure's object stores on loopback. Only tests that are offline import their clients."""

import base64
import datetime
import json
import os
import socket
import subprocess
import urllib.request
import uuid

import pytest

from .isolation import is_offline
from .servers import ROOT, lacking, program
from .waiting import free_port, wait_until


def case(name, *values):
    """Parameters for a test, of which the first is for the `cloud` fixture."""
    return pytest.param(name, *values, marks=[pytest.mark.offline] * (name in ("gcs", "azure")))


def on(*names):
    """Runs a test that takes `cloud` on each of these: minio, gcs or azure."""
    return pytest.mark.parametrize("cloud", [case(name) for name in names], indirect=True)


class _Emulator:
    def __init__(self, command, port, env=None):
        assert is_offline(), "mark this test as offline"
        self.endpoint, self._port = f"http://127.0.0.1:{port}", port
        self._process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=subprocess.DEVNULL)
        wait_until(self._is_up, "the emulator to start", every_s=0.05)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _is_up(self):
        assert self._process.poll() is None, "the emulator has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self._port)) == 0


class FakeGcs(_Emulator):
    def __init__(self):
        port = free_port()
        flags = ["-scheme=http", "-host=127.0.0.1", f"-port={port}", "-backend=memory", "-log-level=error"]
        super().__init__([program("fake-gcs-server"), *flags], port)
        urllib.request.urlopen(f"{self.endpoint}/storage/v1/b", json.dumps({"name": "runs"}).encode()).close()

    def new_url(self):
        return f"gs://runs/{uuid.uuid4().hex[:8]}/my run"

    def settings(self, endpoint):
        return {"STORAGE_EMULATOR_HOST": endpoint}


class Azurite(_Emulator):
    ACCOUNT = "tests"
    KEY = base64.b64encode(b"the key of the tests' account").decode()

    def __init__(self, folder):
        script, port = ROOT / ".tools/azurite/node_modules/.bin/azurite-blob", free_port()
        if not script.exists():
            lacking("Azurite is not installed; .ci/install has what the tests need")
        flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", f"--location={folder}", "--silent"]
        command = [program("node"), script, *flags, "--disableTelemetry", "--skipApiVersionCheck"]
        super().__init__(command, port, {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.KEY}"})
        from azure.storage.blob import ContainerClient

        self.container = ContainerClient.from_connection_string(self.connection_string(self.endpoint), "runs")
        self.container.create_container()

    def new_url(self):
        return f"az://runs/{uuid.uuid4().hex[:8]}/my run"

    def settings(self, endpoint):
        return {"AZURE_STORAGE_CONNECTION_STRING": self.connection_string(endpoint)}

    def connection_string(self, endpoint, key=KEY, sas=None):
        secret = f"SharedAccessSignature={sas}" if sas else f"AccountName={self.ACCOUNT};AccountKey={key}"
        return f"BlobEndpoint={endpoint}/{self.ACCOUNT};{secret}"

    def new_sas(self, permissions="rwld", hours=1):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)
        return generate_container_sas(self.ACCOUNT, "runs", self.KEY, permission=permissions, expiry=expiry)
