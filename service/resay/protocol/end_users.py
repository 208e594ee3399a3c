"""The end users that a request names, as fingerprints, so that what is theirs can be erased."""

import hashlib
from typing import Any

from resay.core import jsontext
from resay.core.jsontext import Json, as_object


def fingerprint(name: Any) -> str:
    return hashlib.sha256(jsontext.encode_sorted(name)).hexdigest()[:32]


def named_in(body: Json, headers: Json | None = None) -> tuple[str, ...]:
    """The fingerprints of the end users in a request, wherever any API puts them."""
    names = (
        body.get("user"),
        body.get("safety_identifier"),
        as_object(body.get("metadata")).get("user_id"),
        (headers or {}).get("anthropic-user-profile-id"),
    )
    return tuple({fingerprint(str(name)): None for name in names if name is not None})
