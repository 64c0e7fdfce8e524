"""The listening socket, and its certificates."""

import logging
import os
import socket
import ssl
from typing import NoReturn

from inferd.api.settings import Tls
from inferd.errors import StartupError

log = logging.getLogger(__name__)

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """`::` takes IPv4 clients too."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(f"cannot listen on {host!r}, port {port}: {cause}") from error


class Certificates:
    """Gives each new connection its TLS context. Raises `StartupError` if the files cannot be used at first."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._versions = self._file_versions()
        self._context = _load(tls)

    def context(self) -> ssl.SSLContext:
        if self._tls.refresh and (versions := self._file_versions()) != self._versions:
            self._versions = versions
            try:
                self._context = _load(self._tls)
                log.info("loaded the changed TLS files")
            except StartupError as error:
                log.warning("%s; the last certificate stays in use", error)
        return self._context

    def _file_versions(self) -> list[tuple[int, int, int]]:
        try:
            paths = filter(None, (self._tls.certfile, self._tls.keyfile, self._tls.ca_certs))
            return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, paths)]
        except OSError:
            return []


def _load(tls: Tls) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:
        raise OSError("the key is encrypted; give it without a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(tls.cert_reqs)
    what = f"--ssl-certfile {tls.certfile!r}" + (f" with --ssl-keyfile {tls.keyfile!r}" if tls.keyfile else "")
    try:
        context.load_cert_chain(tls.certfile, tls.keyfile, refuse_password)
        if tls.ca_certs:
            what = f"--ssl-ca-certs {tls.ca_certs!r}"
            context.load_verify_locations(tls.ca_certs)
        if tls.ciphers:
            what = f"--ssl-ciphers {tls.ciphers!r}"
            context.set_ciphers(tls.ciphers)
    except OSError as error:
        cause = error.strerror or error.args[0]
        if "PEM lib" in cause:  # All that OpenSSL says of a file without the expected part.
            cause = "it takes a certificate and its private key, both in PEM form"
        raise StartupError(f"cannot use {what}: {cause}") from error
    return context
