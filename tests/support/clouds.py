"""A token server on loopback for each cloud's library, and settings for providers at the clouds."""

import json
import secrets
import time
from datetime import UTC, datetime

from aiohttp import web

from resay.core.telemetry import health
from resay.testing import Http, default_script

PROJECT = "/v1/projects/tides/locations/us-east5"


def settings_for(provider):
    return f"""
[providers.bedrock]
base_url = "{provider.url}"
auth = "aws"
[providers.vertex]
base_url = "{provider.url}{PROJECT}"
auth = "google"
[providers.azure]
base_url = "{provider.openai_url}"
auth = "entra"
models = ["gpt-*"]
"""


class Tokens:
    """The provider takes only what this has issued, for as long as that lasts."""

    def __init__(self, provider, folder):
        self.life_s, self.is_up, self.issued, self.refused = 3600, True, [], 0
        self._provider, self._folder, self._until = provider, folder, {}
        provider.aws_secrets["nobody"] = "nothing"
        self.answer, provider.script = default_script, self._check

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._issue), shutdown_timeout=0.1)
        await self._runner.setup()
        url = f"http://127.0.0.1:{await health.listen(self._runner, '127.0.0.1', 0, '')}/token"
        (subject := self._folder / "subject").write_text("a workload")
        account = {"type": "external_account", "audience": "tests", "token_url": url}
        account |= {"subject_token_type": "jwt", "credential_source": {"file": str(subject)}}
        (google := self._folder / "google.json").write_text(json.dumps(account))
        self.env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url, "AWS_DEFAULT_REGION": "us-east-1"}
        self.env |= {"IDENTITY_ENDPOINT": url, "IDENTITY_HEADER": "tests"}
        self.env["GOOGLE_APPLICATION_CREDENTIALS"] = str(google)
        return self

    async def __aexit__(self, *_error):
        await self._runner.cleanup()

    def revoke_all(self):
        self._until.clear()

    async def _issue(self, request):
        await request.read()
        if not self.is_up:
            return web.json_response({"error": "invalid_grant"}, status=400)
        token, key_id, secret = (secrets.token_hex(16) for _ in range(3))
        self.issued += [token, secret]
        self._until[token] = until = time.time() + self.life_s
        self._provider.aws_secrets[key_id] = secret
        aws = {"AccessKeyId": key_id, "SecretAccessKey": secret, "Token": token}
        aws["Expiration"] = datetime.fromtimestamp(until, UTC).isoformat()
        bearer = {"access_token": token, "token_type": "Bearer", "expires_in": self.life_s}
        return web.json_response(aws | bearer | {"expires_on": int(until), "resource": "any"})

    def _check(self, asked):
        sent = asked.headers
        token = sent.get("x-amz-security-token") or sent.get("authorization", "")[7:]
        if self._until.get(token, 0) > time.time():
            return self.answer(asked)
        self.refused += 1
        if "x-amz-date" in sent:
            return Http(
                {"message": f"{token} expired"}, 403, {"x-amzn-errortype": "ExpiredTokenException"}
            )
        return Http({"error": {"code": 401, "message": f"{token} expired"}}, 401)
