"""Tells whether a URI names this machine."""

import ipaddress
import re
from urllib.parse import urlsplit

from truetune.storage.uris import without_credentials


def is_loopback(uri: str) -> bool:
    try:
        host = urlsplit(without_credentials(uri)).hostname or ""
        if re.search(r"[?&](host|hostaddr|service)=", uri):  # a database's option that overrules the host
            return False
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:  # any other name may stand for any machine
        return False
