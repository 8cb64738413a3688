"""The listener's certificate, which can be replaced while it serves."""

import ssl

from proxy.config.problems import ConfigError
from proxy.config.schema import Server


def load_certificate(settings: Server) -> ssl.SSLContext | None:
    """Read the certificate and its key, if the config names them. This blocks."""
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    for key, path in ("tls_cert", settings.tls_cert), ("tls_key", settings.tls_key):
        try:
            open(path, "rb").close()
        except OSError as error:
            raise ConfigError(f"server.{key}: {path}: cannot be read: {error.strerror}.") from None
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # OpenSSL would prompt for one
    except OSError as error:
        is_mismatch = "MISMATCH" in str(error)
        problem = "is not the key of tls_cert" if is_mismatch else "it and tls_cert must be PEM, with no passphrase"
        raise ConfigError(f"server.tls_key: {problem}.") from None
    return context
