"""Tells the parts of a URI that are known to be safe to print or record from those that may be secret.

The scheme, the host, the port, the path and the options in SAFE_OPTIONS are safe. All else counts as a credential.
"""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

HIDDEN = "***"
SAFE_OPTIONS = frozenset(
    # Of pyarrow's file systems.
    "endpoint_override region scheme allow_bucket_creation allow_bucket_deletion allow_delayed_open smart_defaults "
    "tls_ca_file_path tls_ca_dir_path tls_verify_certificates location project_id retry_limit_seconds replication "
    "buffer_size default_block_size kerb_ticket blob_storage_authority blob_storage_scheme dfs_storage_authority "
    "dfs_storage_scheme credential_kind enable_tls tenant_id client_id "
    # Mistakes for endpoint_override, which pyarrow then names.
    "endpoint endpoint_url "
    # Of SQL drivers.
    "user host port dbname unix_socket sslmode sslrootcert sslcert ssl_ca charset driver application_name "
    "connect_timeout timeout mode uri check_same_thread".split()
)
SCHEME = r"[A-Za-z][\w+.-]*"

_SERVERS = re.compile(r"http|postgres|mysql|mariadb|mssql", re.IGNORECASE)  # any other scheme's path names a file
_NO_PASSWORD = ("abfs", "abfss", "wasb", "wasbs", "hdfs", "viewfs")  # as in abfs://container@account/folder
_HOST = r"(?:\[[\da-fA-F:.]+\]|[^/?#;&@:]*)(?::\d+)?"
_SERVER_PLACE = re.compile(
    rf"(?P<place>{_HOST}(?:/[^?#;&@]*|/[\w.~%+@/-]*)?)(?:\?(?P<options>.*)|(?P<rest>[#;&][^@]*))?", re.DOTALL
)


@dataclass(frozen=True)
class Uri:
    """`scheme://login@place?options`, where the place is a host, a port and a path."""

    scheme: str
    login: str
    place: str  # HIDDEN if it can't be told from a password
    options: tuple[str, ...] = ()
    rest: str = ""  # what is none of these, such as a fragment

    @property
    def public(self) -> str:
        """The URI with only its safe parts."""
        return self._joined("", [option for option in self.options if _is_safe(option)])

    @property
    def starred(self) -> str:
        """The URI with stars in the place of each part that may be secret."""
        options = [option if _is_safe(option) else HIDDEN for option in self.options]
        return self._joined(self.login and HIDDEN, options) + (HIDDEN if self.rest and self.place != HIDDEN else "")

    @property
    def secrets(self) -> list[str]:
        values = [option.partition("=")[2] or option for option in self.options if not _is_safe(option)]
        return [part for part in (self.login, *values, self.rest) if part]

    def _joined(self, login: str, options: list[str]) -> str:
        prefix = f"{login}@" if login else ""
        query = "?" + "&".join(options) if options else ""
        return f"{self.scheme}://{prefix}{self.place}{query}"


def split_uri(uri: str) -> Uri:
    """Splits a text that holds `://`. A password may hold any character, percent-encoded or not."""
    scheme, _, rest = uri.partition("://")
    place, _, options = rest.partition("?")
    container = r"(?:[\w.-]+@)?" if scheme.lower() in _NO_PASSWORD else ""
    if not _SERVERS.match(scheme) and re.fullmatch(container + (_HOST if container else "[^:@]*"), place.split("/")[0]):
        return Uri(scheme, "", place, _split_options(options))
    # Any @ may be the one that ends the login. The host is known only if just one choice leaves a valid address.
    is_web = scheme.lower().startswith("http")
    readings = []
    for start in (0, *(found.end() for found in re.finditer("@", rest))):
        login = rest[:start].removesuffix("@")
        found = _SERVER_PLACE.fullmatch(rest, start)
        if found and (is_web or not ("@" in found["place"] or "/" in login.partition(":")[0])):
            readings.append(Uri(scheme, login, found["place"], _split_options(found["options"]), found["rest"] or ""))
    return readings[0] if len(readings) == 1 else Uri(scheme, "", HIDDEN, rest=rest)


def without_credentials(uri: str) -> str:
    """Returns only what is known to be safe of a URI. A text with no `://`, such as `databricks`, stays as it is."""
    return split_uri(uri).public if "://" in uri else uri


def with_encoded_login(uri: str) -> str:
    """Percent-encodes the user and the password, so that no library takes a part of them for the host or the path."""
    login = split_uri(uri).login if "://" in uri else ""
    return uri.replace(f"://{login}@", f"://{quote(login, safe=':%', errors='surrogateescape')}@", 1) if login else uri


def without_secrets(message: str, secrets: list[str]) -> str:
    """Stars out each word of the secrets, since a library may quote them in pieces, decoded or in lower case."""
    words = {word for secret in secrets for form in (secret, unquote(secret)) for word in re.findall(r"[^\W_]+", form)}
    patterns = [word if len(word) > 3 else rf"(?<![^\W_]){word}(?![^\W_])" for word in sorted(words, key=len)[::-1]]
    if not patterns:
        return message
    starred = re.sub("|".join(patterns), HIDDEN, unquote(message), flags=re.IGNORECASE)
    return re.sub(r"\*{3}(?:[^\w\s]*\*{3})+", HIDDEN, starred)


def _split_options(options: str | None) -> tuple[str, ...]:
    return tuple(filter(None, (options or "").split("&")))


def _is_safe(option: str) -> bool:
    name, _, value = option.partition("=")
    return name in SAFE_OPTIONS and re.fullmatch(r"[\w .,:/+~\[\]-]*", unquote(value)) is not None
