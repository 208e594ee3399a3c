"""Google's Application Default Credentials."""

from typing import Any

import google.auth
from google.auth.transport.requests import Request

from resay.backends.providers.sign_in import Outbound, Signer

FIX = (
    "give the workers a Google service account or GOOGLE_APPLICATION_CREDENTIALS, or run "
    "`gcloud auth application-default login`"
)


def signer() -> Signer:
    credentials: Any = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
    transport = Request()

    def sign(request: Outbound) -> dict[str, str]:
        headers: dict[str, str] = {}
        credentials.before_request(transport, request.method, request.url, headers)
        return headers

    return sign
