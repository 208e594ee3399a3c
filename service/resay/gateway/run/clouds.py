"""The clouds under `resay run`: their hosts, a program's SigV4, and stand-ins for a replay."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from resay.backends.providers.sign_in import CloudSignIn, NotSignedIn, Outbound
from resay.core import jsontext
from resay.gateway.run.calls import STAND_IN

TOKEN_URL = "https://aiplatform.googleapis.com/resay-stand-in-token"  # which only a replay serves
TOKEN = {"access_token": STAND_IN, "token_type": "Bearer", "expires_in": 86400}
TOKEN |= {"expires_on": 2**32, "resource": "any"}  # for Azure

_KEY_ID = re.compile(r"AWS4-\S+ Credential=([^/]+)/")
# For each cloud: its addresses and APIs, and the variables and files that hold credentials.
_AWS = (
    r"bedrock-|\baws\.",
    "AWS_ACCESS_KEY_ID AWS_PROFILE AWS_WEB_IDENTITY_TOKEN_FILE AWS_BEARER_TOKEN_BEDROCK "
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "~/.aws/credentials ~/.aws/sso",
)
_GOOGLE = (
    r"aiplatform\.|/projects/[^/]+/locations/",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "~/.config/gcloud/application_default_credentials.json",
)
_AZURE = (r"\.azure\.com|/openai/deployments/", "AZURE_CLIENT_ID IDENTITY_ENDPOINT", "~/.azure")


def key_id_in(headers: Mapping[str, str]) -> str | None:
    """The access key id in a request's SigV4 signature, if it has one."""
    return found[1] if (found := _KEY_ID.match(headers.get("authorization", ""))) else None


class ProgramsSignature:
    """Sends a request to AWS under the signature that the program gave it.

    A signature covers the body, and resay does not have the program's secret. So the program's
    request is sent unchanged, with resay's tool call ids in it. Signed reasoning may need the
    provider's ids back. In that case resay signs with its `own` credentials, if they have the same
    access key.
    """

    fix = "check the program's AWS credentials. Its signature is good for only five minutes"

    def __init__(self, asked: Outbound, own: CloudSignIn | None) -> None:
        self._asked, self._own = asked, own

    async def sign(self, request: Outbound) -> Outbound:
        if self._own:
            rest = {name: v for name, v in request.headers.items() if not name.startswith("x-amz-")}
            with suppress(NotSignedIn):
                signed = await self._own.sign(request._replace(headers=rest))
                if key_id_in(signed.headers) == key_id_in(self._asked.headers):
                    return signed
        return self._asked

    def renew(self) -> None:
        self._own = None


def stand_ins(
    recorded: Iterable[str], held: Collection[str], token_url: str, folder: Path
) -> dict[str, str]:
    """The variables that let an SDK start, for each `recorded` cloud that has no credentials."""
    addresses, changes = " ".join(recorded), dict[str, str]()

    def lacks(hosts: str, variables: str, files: str) -> bool:
        has_file = any(os.path.exists(os.path.expanduser(each)) for each in files.split())
        has_any = has_file or any(each in held for each in variables.split())
        return bool(re.search(hosts, addresses)) and not has_any

    if lacks(*_AWS):
        changes |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), STAND_IN)
    if lacks(*_AZURE):
        changes |= {"IDENTITY_ENDPOINT": token_url, "IDENTITY_HEADER": STAND_IN}
    if lacks(*_GOOGLE):
        (subject := folder / "subject").write_text(STAND_IN)
        account = {"type": "external_account", "audience": "resay", "token_url": token_url}
        account["subject_token_type"] = "urn:ietf:params:oauth:token-type:jwt"
        described = jsontext.encode(account | {"credential_source": {"file": str(subject)}})
        (path := folder / "google.json").write_bytes(described)
        changes["GOOGLE_APPLICATION_CREDENTIALS"] = str(path)
    return changes
