"""Tells from an error of Azure's clients whether it will pass, and what the user can do about it."""

from typing import Any

from azure.core.exceptions import ClientAuthenticationError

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

_KINDS = {
    # The blob was overwritten between two parts of a download.
    "ConditionNotMet": Kind.PASSING,
    "InvalidAuthenticationInfo": Kind.NO_CREDENTIALS,
    "NoAuthenticationInformation": Kind.NO_CREDENTIALS,
    "AuthenticationFailed": Kind.WRONG_CREDENTIALS,
    "AuthorizationFailure": Kind.WRONG_CREDENTIALS,
    "AuthorizationPermissionMismatch": Kind.DENIED,
    "AuthorizationResourceTypeMismatch": Kind.DENIED,
    "InsufficientAccountPermissions": Kind.DENIED,
}
_KEY_STATES = {
    "BlobNotFound": KeyState.ABSENT,
    "BlobAlreadyExists": KeyState.EXISTS,
    "ConditionNotMet": KeyState.EXISTS,
    "InvalidRange": KeyState.EMPTY,
}
_BLOBS = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs"
# A role's data action, and a SAS's letter.
_PERMISSIONS = {
    Operation.READ: ("read", "r"),
    Operation.WRITE: ("write", "w"),
    Operation.LIST: ("read", "l"),
    Operation.DELETE: ("delete", "d"),
}
_ACCOUNT_SETTINGS = "AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING"
_CREDENTIAL_ADVICE = (
    "Check AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN, "
    "or the identity of the node or pod."
)


class AzureFailure(Failure):
    def __init__(self, error: Exception) -> None:
        self._error = error
        response: Any = getattr(error, "response", None)
        self._code: str = response.headers.get("x-ms-error-code", "") if response else ""
        self.key_state = _KEY_STATES.get(self._code)
        if isinstance(error, ClientAuthenticationError) and not self._code:
            # It is from the identity's token server, or from a key that cannot sign.
            is_bad_key = type(error).__name__ == "AzureSigningError"
            self.kind = Kind.WRONG_CREDENTIALS if is_bad_key else Kind.NO_CREDENTIALS
        elif response and response.status_code >= 300:
            self.status = response.status_code
            self.kind = _KINDS.get(self._code) or kind_of_status(self.status)
        else:
            self.kind = Kind.REFUSED if isinstance(error, ValueError) else Kind.NO_ANSWER

    def explain(self, bucket: str, operation: Operation) -> str:
        detail = as_clause(self._error)
        if self.status:
            # The lines after the first may quote the request's signature.
            first_line = str(self._error).partition("\n")[0]
            detail = f"{as_clause(first_line)} ({self._code or self.status})"
        if self.kind is Kind.DENIED:
            action, letter = _PERMISSIONS[operation]
            return (
                f"access denied: {detail}.\nGrant {_BLOBS}/{action} on this container, as the role "
                f"Storage Blob Data Contributor does. A SAS needs the permission {letter}."
            )
        if self._code == "ContainerNotFound":
            return f"the container {bucket} does not exist.\nCreate it, or correct the URL."
        if self.kind in CREDENTIALS:
            firewall = " Check the account's firewall too." * (self._code == "AuthorizationFailure")
            return explain_credentials(detail, self.status, _CREDENTIAL_ADVICE + firewall)
        if self.kind is Kind.REFUSED:
            return f"{detail}.\nCheck the account's settings, and {_ACCOUNT_SETTINGS}."
        return explain_outage(detail, self.status, _ACCOUNT_SETTINGS)
