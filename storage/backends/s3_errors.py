"""Tells from an S3 client's error whether it will pass, and what the user can do about it."""

import json
import re

from botocore import exceptions as boto

from .failure import (
    CREDENTIALS,
    Failure,
    KeyState,
    Kind,
    Operation,
    as_clause,
    explain_outage,
    kind_of_status,
)

# The code decides before the status, because many of these come with a 400.
_CODES = {
    Kind.PASSING: (
        "BandwidthLimitExceeded",
        "ConditionalRequestConflict",
        "DependencyTimeoutException",
        "IDPCommunicationError",
        "IncompleteBody",
        "InternalError",
        "KMSInternalException",
        "LimitExceededException",
        "OperationAborted",
        "PriorRequestNotComplete",
        "RequestLimitExceeded",
        "RequestTimeout",
        "RequestTimeoutException",
        "ServiceUnavailable",
        "SlowDown",
        "TooManyRequests",
        "TooManyRequestsException",
    ),
    Kind.GARBLED: ("BadDigest", "XAmzContentSHA256Mismatch"),
    Kind.NO_CREDENTIALS: ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"),
    Kind.WRONG_CREDENTIALS: (
        "InvalidAccessKeyId",
        "InvalidClientTokenId",
        "InvalidIdentityToken",
        "InvalidToken",
        "InvalidTokenId",
        "SignatureDoesNotMatch",
    ),
    Kind.DENIED: ("AccessDenied", "AccessDeniedException", "Unauthorized"),
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes}
_KEY_STATES = {
    "NoSuchKey": KeyState.ABSENT,
    "PreconditionFailed": KeyState.EXISTS,
    "InvalidRange": KeyState.EMPTY,
}
_CONFLICT = 409
_FAILED_LOOKUPS = (
    boto.NoCredentialsError,
    boto.CredentialRetrievalError,
    boto.TokenRetrievalError,
    # From a credential process that printed nothing, and from a token file that is not there yet.
    json.JSONDecodeError,
    FileNotFoundError,
)
# A credentials file can also look like this while it is being rewritten.
_BAD_SETTINGS = (boto.PartialCredentialsError, boto.ProfileNotFound, boto.ConfigParseError, boto.SSOError)
_CREDENTIAL_ADVICE = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the node's role."
_OPERATION_NAMES = {
    Operation.READ: "GetObject",
    Operation.WRITE: "PutObject",
    Operation.LIST: "ListObjectsV2",
    Operation.DELETE: "DeleteObject",
}
_PERMISSIONS = {"ListObjectsV2": "ListBucket"}


class S3Failure(Failure):
    def __init__(self, error: Exception) -> None:
        answer = self._error = _answer_behind(error) or error
        response = answer.response if isinstance(answer, boto.ClientError) else {}
        self._message: str = response.get("Error", {}).get("Message") or ""
        self.code: str = response.get("Error", {}).get("Code") or ""
        self.key_state = _KEY_STATES.get(self.code)
        self.status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        self.kind = self._kind_of_answer() if response else _kind_of(answer)

    def explain(self, bucket: str, operation: Operation) -> str:
        error, detail = self._error, as_clause(self._error)
        if self.kind is Kind.DENIED:
            return self._explain_denial(getattr(error, "operation_name", _OPERATION_NAMES[operation]))
        if self.code == "NoSuchBucket":
            return f"the bucket {bucket} does not exist.\nCreate it, or correct the URL."
        if self.kind in CREDENTIALS:
            if self.status:
                return f"access denied, the credentials were refused ({self.code}).\n{_CREDENTIAL_ADVICE}"
            if isinstance(error, boto.CredentialRetrievalError):
                # Its text quotes what the source said, which may hold a secret that we cannot know.
                detail = f"their source, {error.kwargs['provider']}, has failed"
            return f"no usable credentials ({detail}).\n{_CREDENTIAL_ADVICE}"
        if self.kind is Kind.REFUSED and self.status:
            return f"{detail}.\nCheck the bucket's settings, its region and AWS_ENDPOINT_URL."
        return explain_outage(detail, self.status, "AWS_ENDPOINT_URL")

    def _explain_denial(self, operation: str) -> str:
        said = as_clause(self._message)
        reason = "" if said.lower() in ("", "access denied") else f": {said}"
        if other := re.search(r"\b(kms|sts):[A-Z]\w+", said):
            advice = f"Grant {other[0]} to this node's role or user."
        elif self.code.startswith("KMS.") or operation.startswith("AssumeRole"):
            advice = "Check the policy of the bucket's KMS key, or the trust policy of the role."
        else:
            advice = f"Grant s3:{_PERMISSIONS.get(operation, operation)} on this prefix."
        return f"access denied on {operation}{reason}.\n{advice}"

    def _kind_of_answer(self) -> Kind:
        code = self.code.removeprefix("KMS.")
        if code in _KINDS:
            return _KINDS[code]
        return Kind.PASSING if self.status == _CONFLICT or "Throttl" in code else kind_of_status(self.status)


def _answer_behind(error: BaseException | None) -> boto.ClientError | None:
    # s3fs raises an OSError from the server's answer, and fsspec may raise another from that.
    while error and not isinstance(error, boto.ClientError):
        error = error.__cause__
    return error


def _kind_of(error: BaseException) -> Kind:
    # botocore has no class for credentials that are still expired after a refresh.
    if isinstance(error, _FAILED_LOOKUPS) or "credentials are still expired" in str(error):
        return Kind.NO_CREDENTIALS
    if isinstance(error, _BAD_SETTINGS):
        return Kind.WRONG_CREDENTIALS
    return Kind.REFUSED if isinstance(error, ValueError | boto.ParamValidationError) else Kind.NO_ANSWER
