"""An agent's key and certificate, and TLS sockets that act as plain ones do."""

import datetime
import socket
import ssl
import threading
from dataclasses import dataclass, field
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from ...ops import memfd

# A key ends with its process, so a certificate needs no expiry, and the nodes' clocks need not agree.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)


@dataclass(frozen=True)
class Identity:
    name: str
    # Both in PEM.
    certificate: bytes
    key: bytes = field(repr=False)


def new_identity(name: str) -> Identity:
    return _self_signed(name, Ed25519PrivateKey.generate())


def identity_from_secret(secret: bytes) -> Identity:
    """One secret always gives the same certificate, because Ed25519's signatures are deterministic."""
    seed = Scrypt(salt=b"outlast", length=32, n=2**14, r=8, p=1).derive(secret)
    return _self_signed("secret", Ed25519PrivateKey.from_private_bytes(seed))


def _self_signed(name: str, key: Ed25519PrivateKey) -> Identity:
    subject, pem = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, _VALID_FROM, _VALID_UNTIL)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(name, builder.sign(key, None).public_bytes(pem), private)


def new_context(me: Identity, trusted: bytes | None, is_server: bool) -> ssl.SSLContext:
    """It accepts only the `trusted` certificate, or with None anyone. Raises ValueError or SSLError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.sslsocket_class = TlsSocket
    if is_server:
        context.num_tickets = 0
    if trusted is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=trusted.decode("ascii"))
    # `ssl` takes a key only from a path.
    with open(memfd.create("outlast-key"), "wb", buffering=0) as file:
        file.write(me.certificate + me.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class TlsSocket(ssl.SSLSocket):
    """If it does not block, one thread may send while another receives."""

    _using: threading.Lock

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # `ssl` never calls __init__, and reads before any handshake if the peer has reset the connection.
        self = super().__new__(cls, *arguments, **options)
        self._using = threading.Lock()
        return self

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        try:
            with self._using:
                return super().recv(buflen, flags)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def send(self, data: Any, flags: int = 0) -> int:
        with self._using:
            return super().send(data, flags)

    def shutdown(self, how: int) -> None:
        """SSLSocket's own would end the decryption of what is still to arrive."""
        socket.socket.shutdown(self, how)
