"""The `--remote` URL, whose credentials must never be shown."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from kvd.errors import KvdError

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = {*_TLS_FILES, "ssl_password", "ssl_cert_reqs", "ssl_check_hostname"}
_FORM = "valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTIONS], with special characters percent-encoded"


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    db: int
    login: dict[str, str] = field(repr=False)
    tls: dict[str, Any] | None = field(repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"valkey{'' if self.tls is None else 's'}://{host}:{self.port}{f'/{self.db}' if self.db else ''}"

    def redact(self, text: str) -> str:
        """Servers quote the arguments of commands that they do not know, a login among them."""
        for secret in (self.login.get("password"), (self.tls or {}).get("ssl_password"), self.login.get("username")):
            if secret:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return ascii(text.partition(", with args")[0][:200])[1:-1]


def parse_address(url: str) -> Address:
    """No error quotes any part of the URL: in a mistyped one, any part may be the password."""
    try:
        parts = urlsplit(url.strip())
        port, db = parts.port or 6379, int(parts.path.strip("/") or 0)
        options: dict[str, Any] = dict(parse_qsl(parts.query, strict_parsing=True))
        if parts.scheme not in ("valkey", "valkeys", "redis", "rediss") or not parts.hostname or parts.fragment:
            raise ValueError
    except ValueError:
        raise KvdError(f"--remote is not a URL of the form {_FORM}") from None
    login = {"username": parts.username, "password": parts.password}
    login = {name: options.pop(name, unquote(value or "")) for name, value in login.items()}
    secure = parts.scheme in ("valkeys", "rediss")
    if options.keys() - _TLS_OPTIONS:
        raise KvdError(f"--remote has an unknown option; those known are {', '.join(sorted(_TLS_OPTIONS))}")
    if options and not secure:
        raise KvdError("--remote has TLS options, so it must begin with valkeys:// or rediss://")
    for name in _TLS_FILES:
        if name in options and not os.access(options[name], os.R_OK):
            raise KvdError(f"--remote: the file given as {name} cannot be read")
    verify = options.setdefault("ssl_cert_reqs", "required")
    check_name = options.get("ssl_check_hostname", "true").lower()
    if verify not in ("required", "none") or check_name not in ("true", "false"):
        raise KvdError("--remote: ssl_cert_reqs is required or none, and ssl_check_hostname is true or false")
    # Unlike the library, check the name by default: without that, any certificate of a public authority would pass.
    options["ssl_check_hostname"] = verify == "required" and check_name == "true"
    return Address(parts.hostname, port, db, {k: v for k, v in login.items() if v}, options if secure else None)
