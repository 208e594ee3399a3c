"""Each cloud's official SDK runs a tool loop through the gateway and under `resay run`."""

import json
import os
import sys
from pathlib import Path

import pytest

from resay.testing import default_script
from tests.support.clouds import Tokens, settings_for
from tests.support.lab import run_program

AGENT = (sys.executable, Path(__file__).with_name("agents") / "clouds.py")
HOSTS = {
    "boto3": "bedrock-runtime.us-east-1.amazonaws.com",
    "bedrock": "bedrock-runtime.us-east-1.amazonaws.com",
    "vertex": "us-east5-aiplatform.googleapis.com",
    "genai": "us-east5-aiplatform.googleapis.com",
    "azure": "tides.openai.azure.com",
}
KEYS = {"AWS_ACCESS_KEY_ID": "program", "AWS_SECRET_ACCESS_KEY": "its-own-secret"}


def ids_in(ran):
    assert ran.code == 0, ran.err
    ids, said = zip(*map(json.loads, ran.out.splitlines()), strict=True)
    assert [each.startswith("The tool says: ") and "14:10" in each for each in said] == [True] * 2
    return set(ids)


@pytest.mark.parametrize("sdk", HOSTS)
async def test_through_the_gateway(lab, provider, sdk):
    async with Tokens(provider, lab.folder) as tokens:
        lab.configure(settings_for(provider))
        _, gateway = await lab.spawn(**tokens.env), await lab.gateway()
        env = os.environ | tokens.env | KEYS  # which the provider does not know
        runs = [await run_program(*AGENT, sdk, gateway.url, env=env) for _ in range(2)]
    assert (len(ids_in(runs[0]) | ids_in(runs[1])), provider.calls) == (4, 4)


async def test_boto3_gives_a_gateway_key_as_its_access_key(lab, provider):
    async with Tokens(provider, lab.folder) as tokens:
        lab.configure(settings_for(provider))
        _, gateway = await lab.spawn(**tokens.env), await lab.gateway(RESAY_GATEWAY_KEY="program")
        assert ids_in(await run_program(*AGENT, "boto3", gateway.url, env=os.environ | KEYS))
        env = os.environ | KEYS | {"AWS_ACCESS_KEY_ID": "other"}
        assert (
            "(UnrecognizedClientException)"
            in (await run_program(*AGENT, "boto3", gateway.url, env=env)).err
        )


@pytest.mark.parametrize("sdk", HOSTS)
async def test_under_resay_run_and_in_a_replay_with_no_credentials(project, internet, sdk):
    provider = project.provider
    async with Tokens(provider, project.folder) as tokens:
        env = tokens.env | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        runs = [
            await project.resay("run", *options, "--", *AGENT, sdk, **env)
            for options in ((), ("--record", "run.json"))
        ]
    project.cache_file.unlink()
    runs.append(
        await project.resay(
            "run", "--replay", "run.json", "--", *AGENT, sdk, HOME=str(project.folder)
        )
    )
    assert (len(set.union(*map(ids_in, runs))), provider.calls) == (6, 4)
    assert {each.host for each in internet.seen} == {HOSTS[sdk]}
    recorded = (project.folder / "run.json").read_text()
    assert not any(each in recorded for each in tokens.issued)


async def test_a_program_is_signed_for_anew_only_if_its_reasoning_needs_the_ids(project, internet):
    project.provider.aws_secrets = {"program": "its-own-secret"}
    project.provider.script = default_script
    ids_in(await project.resay("run", "--", *AGENT, "boto3", **KEYS))
    assert b"tooluse_" in internet.seen[1].body and b'"rp-' not in internet.seen[1].body
    assert b'"rp-' in internet.seen[3].body  # with no reasoning, the program's own request goes
