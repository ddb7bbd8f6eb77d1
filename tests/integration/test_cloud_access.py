"""URLs, credentials and permissions of Google's and Azure's stores."""

import base64
import http.server
import json
import logging
import sys
import threading
import urllib.parse

import fsspec.config
import pytest

from outlast.cli.checks.store import check_storage
from outlast.ops import OutlastError
from outlast.ops.backoff import Backoff
from outlast.storage import StorageError, open_store
from outlast.storage.backends import bucket, clients
from rig.emulators import on
from rig.jobs import outlast
from rig.relay import NOT_HTTP, GoogleAnswer

CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
BLOBS = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(bucket, "_BACKOFF", Backoff(0, 0))
    monkeypatch.setattr(clients, "_RENEWAL_GAP_S", 0)


def error_of(call, *arguments):
    with pytest.raises(StorageError) as caught:
        call(*arguments)
    return caught.value


def doctors_advice(url):
    (failed,) = (each for each in check_storage(open_store(url), None) if each.verdict == "failed")
    return failed.mend


@pytest.mark.offline
def test_each_spelling_of_a_url_names_one_run():
    with_account = "abfss://runs@acct.dfs.core.windows.net"
    for typed, url in {
        "GCS://my.bucket//a b/": "gs://my.bucket/a b",
        "abfs://runs/a/": "az://runs/a",
        "abfss://runs": "az://runs",
        "az://runs@acct.blob.core.windows.net/a@b": f"{with_account}/a@b",
        "abfs://runs@acct.dfs.core.windows.net": with_account,
    }.items():
        assert open_store(typed).url == open_store(url).url == url


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("az:/runs/a", "must be followed by ://"),
        ("gs://", "not a bucket name"),
        ("az://My_Runs/a", "not a container name"),
        ("gs://key:hush-hush@bucket/a", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("az://runs/a?sv=1&sig=hush-hush", "AZURE_STORAGE_SAS_TOKEN"),
        ("abfss://runs@acct.dfs.core.windows.net/a?sig=hush-hush", "must not hold credentials"),
        ("abfss://runs:hush-hush@acct.dfs.core.windows.net/a", "must not hold credentials"),
        (
            "abfss://runs@acct.dfs.core.windows.net.example.invalid/a",
            "container@account.dfs.core.windows.net/",
        ),
        ("https://acct.blob.core.windows.net/runs?sv=1&sig=hush-hush", "az://container/prefix"),
        ("AccountName=acct;AccountKey=hush-hush", "must not hold a connection string"),
    ],
)
def test_a_bad_url_is_refused_and_its_secret_is_not_shown(url, complaint):
    with pytest.raises(OutlastError, match=complaint) as caught:
        open_store(url)
    assert "hush-hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "extra", "modules"),
    [("gs://runs/a", "gcs", ["gcsfs", "gcsfs.core"]), ("az://runs/a", "azure", ["adlfs"])],
)
def test_a_missing_extra_is_named(url, extra, modules, monkeypatch):
    monkeypatch.delitem(sys.modules, f"outlast.storage.backends.{extra}", raising=False)
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    result = outlast("status", url)
    assert result.code == 2 and f"pip install 'outlast[{extra}]'" in result.err


@on("gcs")
def test_the_doctor_names_googles_permission(cloud):
    for requests, message, expected in [
        (r"GET .*/o\?", "Forbidden", "storage.objects.list"),
        ("POST", "Forbidden", "storage.objects.create"),
        ("GET .*alt=media", "Forbidden", "storage.objects.get"),
        ("DELETE", "Forbidden", "storage.objects.delete"),
        ("POST", "a@b does not have storage.objects.delete access to the object.", "storage.objects.delete"),
        ("POST", "Permission denied on Cloud KMS key.", "roles/cloudkms.cryptoKeyEncrypterDecrypter"),
        ("POST", "Provided scope(s) are not authorized", "scope cloud-platform"),
    ]:
        cloud.relay.inject(requests, GoogleAnswer(403, "forbidden", message))
        assert expected in doctors_advice(cloud.url)


class TokenServer(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, answer = self.server.answer
        self.server.asked += 1
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def token_server():
    with http.server.HTTPServer(("127.0.0.1", 0), TokenServer) as server:
        server.answer, server.asked = (200, {"access_token": "a-token", "expires_in": 3600}), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def service_account_key(token_server):
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()).decode()
    token_uri = f"http://127.0.0.1:{token_server.server_port}"
    account = {"type": "service_account", "project_id": "tests", "client_email": "tests@example.invalid"}
    return json.dumps(account | {"private_key": pem, "token_uri": token_uri}, indent=1)


@on("gcs")
def test_a_key_file_may_come_late_and_be_revoked_for_a_while(cloud, token_server, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file := tmp_path / "key.json"))
    store = open_store(cloud.url)
    missing = error_of(store.write, "file", b"kept")
    assert missing.is_ambiguous and "no usable credentials" in str(missing)
    assert not cloud.relay.requests, "it must not go on anonymously"

    key_file.write_text(service_account_key(token_server))
    store.write("file", b"kept")
    assert store.read("file") == b"kept" and token_server.asked == 1

    working, token_server.answer = token_server.answer, (400, {"error": "invalid_grant"})
    cloud.relay.inject("", GoogleAnswer(401, "authError"), times=1)
    assert not error_of(store.read, "file").refused
    mistake = error_of(open_store(cloud.url).read, "file")
    assert mistake.refused and not mistake.is_ambiguous and "invalid_grant" in str(mistake)
    token_server.answer = working
    assert store.read("file") == b"kept"


@on("gcs")
def test_a_key_file_that_is_not_json_is_named_in_plain_words(cloud, tmp_path, monkeypatch):
    (key_file := tmp_path / "key.json").write_text("not json")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key_file))
    assert "is not a valid json file: Expecting value" in str(error_of(open_store(cloud.url).read, "file"))


@on("gcs")
def test_a_key_in_place_of_its_path_is_not_shown(cloud, token_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", service_account_key(token_server))
    message = str(error_of(open_store(cloud.url).read, "file"))
    assert "was not found" in message and "private_key" not in message


@on("azure")
def test_the_doctor_names_azures_permission(cloud, monkeypatch):
    for letter, action in {"l": "read", "w": "write", "r": "read", "d": "delete"}.items():
        sas = cloud.server.new_sas("rwld".replace(letter, ""))
        monkeypatch.setenv(CONNECTION_STRING, cloud.server.connection_string(cloud.relay.endpoint, sas=sas))
        advice = doctors_advice(cloud.url)
        assert f"Grant {BLOBS}/{action} " in advice and f"the permission {letter}." in advice


@on("azure")
def test_no_error_or_log_shows_a_key_or_a_sas(cloud, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    connect, live = cloud.server.connection_string, cloud.relay.endpoint
    cloud.relay.inject("/garbled", NOT_HTTP)
    wrong_key, expired = base64.b64encode(b"a wrong key").decode(), cloud.server.new_sas(hours=-1)
    signature = expired.rpartition("sig=")[2]
    for text, key, expected in [
        (connect(live, key=wrong_key), "file", "the credentials were refused"),
        (connect(live, key="no-base64-key"), "file", "no usable credentials"),
        (connect(live, sas=expired), "file", "the credentials were refused"),
        (connect(live, sas=expired), "garbled", "sig=***"),
        (f"{wrong_key};broken", "file", "malformed"),
    ]:
        monkeypatch.setenv(CONNECTION_STRING, text)
        shown = str(error_of(open_store(cloud.url).write, key, b"")) + caplog.text
        assert expected in shown
        for secret in (wrong_key, "no-base64-key", signature, urllib.parse.unquote(signature)):
            assert secret not in shown


@on("azure")
def test_the_account_must_be_named_and_be_that_of_the_url(cloud, monkeypatch):
    open_store("az://runs/named").write("file", b"x")
    assert open_store("abfss://runs@tests.dfs.core.windows.net/named").read("file") == b"x"
    other = error_of(open_store("abfss://runs@other.dfs.core.windows.net/named").read, "file")
    assert other.refused and "for the account tests, not other" in str(other)

    monkeypatch.delenv(CONNECTION_STRING)
    unnamed = error_of(open_store(cloud.url).read, "file")
    assert unnamed.refused and "AZURE_STORAGE_ACCOUNT_NAME" in str(unnamed)
    assert "no storage account is named" in str(unnamed)


@pytest.mark.offline
def test_a_node_without_an_azure_identity_does_not_go_on_anonymously(monkeypatch):
    monkeypatch.delenv(CONNECTION_STRING)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "tests")
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"account_host": "127.0.0.1:9"})
    error = error_of(open_store("az://runs/a").read, "file")
    assert error.refused and error.is_ambiguous
    assert "no usable credentials: DefaultAzureCredential" in str(error)


@on("azure")
def test_the_folders_of_a_hierarchical_namespace_are_no_keys(cloud):
    cloud.server.container.upload_blob("nested/a/b", b"", metadata={"hdi_isfolder": "true"})
    (store := open_store("az://runs/nested")).write("a/b/file", b"")
    assert store.keys("a") == ["a/b/file"]
