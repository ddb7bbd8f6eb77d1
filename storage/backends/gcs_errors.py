"""Tells from an error of Cloud Storage or google-auth whether it will pass, and what the user can do."""

import json
import re

from google.auth import exceptions as auth

from .failure import (
    CREDENTIALS,
    Failure,
    KeyState,
    Kind,
    Operation,
    as_clause,
    explain_credentials,
    explain_outage,
    kind_of_status,
)

_UNAUTHORIZED, _FORBIDDEN, _NOT_FOUND, _CONFLICT = 401, 403, 404, 409
_KEY_STATES = {_NOT_FOUND: KeyState.ABSENT, 412: KeyState.EXISTS, 416: KeyState.EMPTY}
# These come with a 403.
_THROTTLING = ("rateLimitExceeded", "userRateLimitExceeded")
_PERMISSIONS = {
    Operation.READ: "storage.objects.get",
    Operation.WRITE: "storage.objects.create",
    Operation.LIST: "storage.objects.list",
    Operation.DELETE: "storage.objects.delete",
}
_CREDENTIAL_ADVICE = (
    "Check GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default login`, "
    "or the service account of the node or pod."
)
# A proxy may answer with a whole page.
_MAX_MESSAGE_LENGTH = 500


class ResponseError(Exception):
    def __init__(self, status: int, body: str) -> None:
        self.status, self.reason, message = status, "", body
        try:
            error = json.loads(body)["error"]
            message = error["message"]
            self.reason = error["errors"][0]["reason"]
        except (ValueError, LookupError, TypeError):
            pass  # A download's error is plain text.
        super().__init__(as_clause(message)[:_MAX_MESSAGE_LENGTH])


class GcsFailure(Failure):
    def __init__(self, error: Exception) -> None:
        # gcsfs turns every failed refresh into a 401 of its own.
        self._error = error = error.__cause__ if isinstance(error.__cause__, auth.GoogleAuthError) else error
        if isinstance(error, ResponseError):
            self.status, self.kind = error.status, _kind_of_answer(error)
            if "bucket does not exist" not in str(error):
                self.key_state = _KEY_STATES.get(error.status)
        else:
            self.kind = _kind_of(error)

    def explain(self, bucket: str, operation: Operation) -> str:
        # google-auth gives an error its cause as a second argument, and so would print a tuple.
        parts = self._error.args if isinstance(self._error, auth.GoogleAuthError) else [self._error]
        said = ": ".join(map(as_clause, parts))
        detail = f"{said} ({self.status})".strip() if self.status else said
        if self.kind is Kind.DENIED:
            return f"access denied: {detail}.\n{_advice_on_denial(said, operation)}"
        if self.status == _NOT_FOUND:
            return f"the bucket {bucket} does not exist.\nCreate it, or correct the URL."
        if self.kind in CREDENTIALS:
            return explain_credentials(detail, self.status, _CREDENTIAL_ADVICE)
        if self.kind is Kind.REFUSED:
            return f"{detail}.\nCheck the bucket's settings and STORAGE_EMULATOR_HOST."
        return explain_outage(detail, self.status, "STORAGE_EMULATOR_HOST")


def _advice_on_denial(said: str, operation: Operation) -> str:
    if "KMS" in said:
        return "Grant roles/cloudkms.cryptoKeyEncrypterDecrypter on the key to Cloud Storage's service agent."
    if "scope" in said:
        return "Give the node the access scope cloud-platform, or use workload identity."
    # The server's word comes first: to overwrite an object takes storage.objects.delete.
    named = re.search(r"\bstorage\.objects\.\w+", said)
    permission = named[0] if named else _PERMISSIONS[operation]
    return f"Grant {permission} on this bucket. The role roles/storage.objectUser has all that a run needs."


def _kind_of_answer(error: ResponseError) -> Kind:
    if error.reason in _THROTTLING or error.status == _CONFLICT:
        return Kind.PASSING
    if error.status == _UNAUTHORIZED:
        return Kind.NO_CREDENTIALS
    return Kind.DENIED if error.status == _FORBIDDEN else kind_of_status(error.status)


def _kind_of(error: BaseException) -> Kind:
    if isinstance(error, auth.GoogleAuthError):
        # These are OAuth's words for a key that the token server has turned down.
        is_wrong = re.search("invalid_grant|invalid_client|unauthorized_client", str(error))
        return Kind.WRONG_CREDENTIALS if is_wrong else Kind.NO_CREDENTIALS
    is_mistake = isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)
    return Kind.REFUSED if is_mistake else Kind.NO_ANSWER
