"""The files that TLS needs, read and checked before anything listens or loads."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn


@dataclass(frozen=True, slots=True)
class Certificate:
    """A server's certificate and key: as a context for HTTP, and as PEM for gRPC."""

    context: ssl.SSLContext
    chain: bytes
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, certfile: Path, keyfile: Path | None) -> "Certificate":
        """Without a `keyfile`, the key follows the certificate in its file. Raises `ValueError`."""
        keyfile = keyfile or certfile
        chain, key = _read_pem(certfile, "CERTIFICATE"), _read_pem(keyfile, "PRIVATE KEY")

        def refuse_password() -> NoReturn:  # OpenSSL would otherwise ask on the terminal.
            raise ValueError(f"the key in {str(keyfile)!r} is encrypted. Decrypt it with `openssl pkey`.")

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(certfile, keyfile, refuse_password)
        except ssl.SSLError as error:
            reason = (error.reason or "one of them is damaged").replace("_", " ").lower()
            files = f"the certificate in {str(certfile)!r} and the key in {str(keyfile)!r}"
            raise ValueError(f"{files} cannot be used together: {reason}") from None
        return cls(context, chain, key)


@dataclass(frozen=True, slots=True)
class Authorities:
    """The certificates that a client trusts, in place of the system's."""

    context: ssl.SSLContext
    pem: bytes

    @classmethod
    def read(cls, cafile: Path) -> "Authorities":
        """Raises `ValueError`."""
        pem = _read_pem(cafile, "CERTIFICATE")
        try:
            return cls(ssl.create_default_context(cafile=cafile), pem)
        except ssl.SSLError:
            raise ValueError(f"a certificate in {str(cafile)!r} is damaged") from None


def _read_pem(path: Path, kind: str) -> bytes:
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if f"{kind}-----".encode() not in content:
        raise ValueError(f"{str(path)!r} holds no {kind.lower()} in PEM form")
    return content
