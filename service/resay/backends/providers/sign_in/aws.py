"""SigV4, with botocore's chain of credentials."""

import re
from urllib.parse import urlsplit

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import NoCredentialsError, NoRegionError
from botocore.session import Session

from resay.backends.providers.sign_in import Outbound, Signer

FIX = (
    "give the workers an AWS role, AWS_PROFILE or AWS_ACCESS_KEY_ID, or run `aws sso login`. "
    "If base_url has no region, also set AWS_DEFAULT_REGION"
)
_REGION = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.")


def signer() -> Signer:
    if (credentials := (session := Session()).get_credentials()) is None:
        raise NoCredentialsError

    def sign(request: Outbound) -> dict[str, str]:
        host = urlsplit(request.url).hostname or ""
        region = (
            found[1] if (found := _REGION.search(host)) else session.get_config_variable("region")
        )
        if not region:
            raise NoRegionError
        service = "bedrock-mantle" if "bedrock-mantle" in host else "bedrock"
        own = {name: value for name, value in request.headers.items() if name.startswith("x-amz")}
        signed = AWSRequest(request.method, request.url, own, request.body)
        SigV4Auth(credentials.get_frozen_credentials(), service, region).add_auth(signed)
        return {name.lower(): value for name, value in signed.headers.items()}

    return sign
