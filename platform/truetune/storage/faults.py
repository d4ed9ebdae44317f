"""Sorts pyarrow's errors, which differ only in their text, into a refusal, no network and an outage."""

import re

from truetune.errors import OutageError, StorageError, first_line

_REFUSED = re.compile(r"ACCESS_DENIED|HTTP status 403|PERMISSION_DENIED")
_UNREACHABLE = re.compile(r"curlCode: (5|6|7|35|60|77)\b")  # no address, no connection, or no trusted certificate
_PASSING = re.compile(
    r"NETWORK_CONNECTION|UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT|InternalError"
    r"|HTTP status (408|429|50[0234])"
)


class Refused(StorageError):
    """The store answered that these credentials may not do this."""


def storage_error(place: object, error: Exception, has_answered: bool) -> StorageError:
    """Returns our error for pyarrow's. A store that can't be reached is in an outage only if it `has_answered`."""
    cause = first_line(OSError(str(error).rpartition("AWS Error ")[2]))
    fault = f"{place}: the storage failed ({cause})"
    if _UNREACHABLE.search(cause) and not has_answered:
        return StorageError(
            f"{place}: the storage can't be reached ({cause}). Check the network, any proxy, and the endpoint: "
            "for S3, AWS_ENDPOINT_URL."
        )
    if _PASSING.search(cause):
        return OutageError(f"{fault}. It is down or overloaded.")
    if _REFUSED.search(cause):
        return Refused(
            f"{fault}. Check that the credentials in the environment (for S3, AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY) are right, and may list, read, write and delete under this prefix."
        )
    return StorageError(
        f"{fault}. Check the bucket, and the endpoint and credentials in the environment: for S3, AWS_ENDPOINT_URL, "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    )
