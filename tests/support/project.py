"""A user's folder with no server behind it, in which commands are run with `resay run`."""

import itertools
import json
import os
import sys

import trustme

from resay.core.network import TRUST_VARIABLES
from resay.testing import Say
from tests.support.lab import RESAY, run_program, run_resay

# A program with no SDK, which starts quickly. It prints what it is told for each of its requests.
ASK = """
import json, os, sys, urllib.error, urllib.request

MAKERS = {"OPENAI_BASE_URL": "https://api.openai.com/v1"}

def fetch(url, data=None, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers)).read()
    except urllib.error.HTTPError as error:
        return error.read()

def post(body, route="/chat/completions", base="OPENAI_BASE_URL", **headers):
    key = os.environ.get("PROGRAM_KEY", "sk-of-the-program")
    sent = {"content-type": "application/json", "authorization": f"Bearer {key}", **headers}
    url = os.environ.get(base, MAKERS.get(base, base))
    return json.loads(fetch(url + route, json.dumps(body).encode(), **sent))

def say(text, model="gpt-4o-mini", at={}, **more):
    got = post({"model": model, "messages": [{"role": "user", "content": text}], **more}, **at)
    return got["error"]["message"] if "error" in got else got["choices"][0]["message"]["content"]
"""


def counting():
    """A script whose answers all differ."""
    numbers = itertools.count()
    return lambda _asked: Say(f"answer {next(numbers)}")


class Project:
    def __init__(self, folder, provider, resay=RESAY):
        self.folder = folder
        self.cache_file = folder / ".resay/cache.db"
        self.command = list(resay)
        # Its commands trust one authority that signs nothing, and so can reach no real provider.
        if not (roots := folder.parent / f"nobody-{os.getpid()}.pem").exists():
            trustme.CA().cert_pem.write_to_path(roots)
        self.env = (
            os.environ
            | dict.fromkeys(TRUST_VARIABLES, str(roots))
            | {
                "SSL_CERT_DIR": os.devnull,
                "OPENAI_BASE_URL": provider.openai_url,
                "ANTHROPIC_BASE_URL": provider.url,
                "GOOGLE_GEMINI_BASE_URL": provider.url,
            }
        )
        del self.env["RESAY_CONFIG"]

    async def program(self, *command, timeout=120, **env):
        """A variable that is None is left out."""
        return await run_program(*command, env=self._env(env), cwd=self.folder, timeout=timeout)

    async def resay(self, *arguments, timeout=120, **env):
        if self.command != RESAY:
            return await self.program(*self.command, *arguments, timeout=timeout, **env)
        return await run_resay(*arguments, env=self._env(env), cwd=self.folder, timeout=timeout)

    def _env(self, changes):
        return {name: value for name, value in (self.env | changes).items() if value is not None}

    async def run(self, code, *options, **env):
        return await self.resay("run", *options, "--", sys.executable, "-c", ASK + code, **env)

    async def shown(self, *arguments):
        ran = await self.resay("show", "--json", *arguments)
        assert ran.code == 0, ran.err
        return json.loads(ran.out)
