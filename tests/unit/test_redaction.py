import pytest

from outlast.ops.redaction import redact

KEY = "Zm9vYmFyYmF6cXV4+/1234=="


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AZURE_STORAGE_ACCOUNT_KEY", KEY),
        ("AZURE_STORAGE_KEY", "letters"),
        ("AZURE_STORAGE_CONNECTION_STRING", "Server=db;Pwd=hunter2"),
        ("ConnectionString", KEY),
        ("GCP_SA_KEY", '{"type": "service_account"}'),
        ("GOOGLE_API_KEY", KEY),
        ("OPENAI_KEY", "sk-12345"),
        ("encryption_key", "averylongpassphrase"),
    ],
)
def test_the_value_of_a_secret_variable_is_hidden(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact(f"got {value} here") == "got *** here"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SORT_KEY", "validation_accuracy"),
        ("CACHE_KEY", "linux-py311"),
        ("LOSS_KEY", "train/loss"),
        ("MONKEY", "capuchin-7"),
        ("KEYBOARD", "us-intl-2"),
        ("KMS_KEY_ID", "alias/runs-2"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "training01"),
        ("GCP_SA_KEY_FILE", "/etc/keys/sa.json"),
    ],
)
def test_the_value_of_an_ordinary_variable_is_left(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact(f"got {value} here") == f"got {value} here"


@pytest.mark.parametrize(
    "text",
    [
        "AccountName=training01;AccountKey={};EndpointSuffix=example.net",
        "SharedAccessKey={}",
        "aws_secret_access_key = {}\nregion = here",
        "{{'SecretAccessKey': '{0}', 'SessionToken': '{0}', 'Version': 1}}",
        "'-----BEGIN PRIVATE KEY-----{}-----END PRIVATE KEY-----'",
    ],
)
def test_a_secret_is_known_by_what_stands_before_it(text):
    assert redact(text.format(KEY)) == text.format("***")


def test_the_key_of_a_connection_string_is_hidden_on_its_own(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=training01;AccountKey={KEY}")
    assert redact(f"training01 refused {KEY}") == "training01 refused ***"


@pytest.mark.parametrize(
    "text",
    [
        "sorted(rows, key=operator.itemgetter(0))",
        "KeyError: 'AccountKey'",
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the role.",
        "client(aws_secret_access_key=settings.secret, aws_session_token=session_token)",
    ],
)
def test_ordinary_text_is_left(text):
    assert redact(text) == text


@pytest.mark.parametrize(("value", "is_shown"), [("/var/run/gcs/key.json", True), (f"/{KEY}", False)])
def test_the_path_of_googles_key_file_is_shown(monkeypatch, value, is_shown):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", value)
    assert (value in redact(f"File {value} was not found")) == is_shown
