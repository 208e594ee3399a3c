"""Google's own SDK."""

import sys

import pytest
from aiohttp import web
from google import genai
from google.genai import errors, models, types

from resay.core.telemetry import health
from resay.protocol.apis import APIS
from resay.testing import Events, Http
from tests.acceptance.agents.job import KEY, QUESTION, SYSTEM, script
from tests.acceptance.test_agents import IDS, calls_of_three_runs
from tests.support.bodies import GEMINI, ask
from tests.support.keys import key_of

MODEL = "gemini-2.5-flash"
OPENING = "from google import genai\nsdk = genai.Client()\n"


def sdk_at(url):
    return genai.Client(api_key=KEY, http_options={"base_url": url}).aio


async def by_itself(job, stream):
    """The SDK runs the tools."""
    config = {"tools": [job.tool], "system_instruction": SYSTEM}
    async with sdk_at(job.url) as sdk:
        chat = sdk.chats.create(model=MODEL, config=config)
        if not stream:
            return (await chat.send_message(QUESTION)).text
        chunks = [each async for each in await chat.send_message_stream(QUESTION)]
    parts = [part for chunk in chunks for part in chunk.parts or ()]
    return "".join(part.text or "" for part in parts).replace("Let me look.", "")


async def by_hand(job, stream):
    """As Google's guide has it: the results carry no id."""
    config = {"tools": [job.tool], "automatic_function_calling": {"disable": True}}
    asked = {"model": MODEL, "contents": [QUESTION], "config": config}
    async with sdk_at(job.url) as sdk:
        while True:
            if stream:
                chunks = [each async for each in await sdk.models.generate_content_stream(**asked)]
            else:
                chunks = [await sdk.models.generate_content(**asked)]
            if not (calls := [call for each in chunks for call in each.function_calls or ()]):
                return "".join(each.text for each in chunks)
            outputs = [{"result": await job.tool(**call.args)} for call in calls]
            parts = [
                types.Part.from_function_response(name="get_tide", response=o) for o in outputs
            ]
            asked["contents"] += [each.candidates[0].content for each in chunks]
            asked["contents"].append(types.Content(role="user", parts=parts))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("agent", [by_itself, by_hand])
async def test_an_agent_replays_and_may_diverge(gateway, provider, agent, stream, ids):
    provider.script, provider.make_id = script, IDS[ids]
    assert await calls_of_three_runs(provider, lambda job: agent(job, stream), gateway.url) == [
        3,
        0,
        1,
    ]


async def test_errors_are_raised_as_its_own_and_side_routes_work(gateway, provider):
    begun = {"candidates": [{"content": {"parts": [{"text": "High"}]}}]}
    provider.then(Http({"error": {"code": 400, "message": "No such thing"}}, 400), Events([begun]))
    async with sdk_at(gateway.url) as sdk:
        with pytest.raises(errors.ClientError, match="No such thing"):
            await sdk.models.generate_content(model=MODEL, contents="ping")
        with pytest.raises(errors.ServerError, match="stream_cut"):
            _ = [
                each
                async for each in await sdk.models.generate_content_stream(
                    model=MODEL, contents="ping"
                )
            ]
        assert (await sdk.models.count_tokens(model=MODEL, contents="ping")).total_tokens > 0
        assert (await sdk.models.get(model=MODEL)).name == f"models/{MODEL}"


async def test_under_resay_run_it_needs_no_change(project):
    code = f"{OPENING}print(sdk.models.generate_content(model={MODEL!r}, contents='ping').text)"
    for _ in range(2):
        ran = await project.resay("run", "--", sys.executable, "-c", code, GOOGLE_API_KEY="its-own")
        assert ran.out == "answer 0\n", ran.err
    assert [each.headers["x-goog-api-key"] for each in project.provider.requests] == ["its-own"]


async def test_under_resay_run_it_uploads_a_file(project):
    async def files(request):
        size = len(await request.read())
        if "upload_id" not in request.query:
            to = f"{request.url.origin()}/upload/v1beta/files?upload_id=1"
            return web.json_response({}, headers={"x-goog-upload-url": to})
        file = {"name": "files/1", "sizeBytes": size}
        return web.json_response({"file": file}, headers={"x-goog-upload-status": "final"})

    runner = web.ServerRunner(web.Server(files))
    await runner.setup()
    url = f"http://127.0.0.1:{await health.listen(runner, '127.0.0.1', 0, '')}"
    (project.folder / "tides.txt").write_text("14:10")
    code = f"{OPENING}print(sdk.files.upload(file='tides.txt').size_bytes)"
    env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY}
    ran = await project.resay("run", "--", sys.executable, "-c", code, **env)
    await runner.cleanup()
    assert ran.out == "5\n", ran.err


def place_of(field):
    """The members of the body to which the SDK writes a field of its config, if it sends it."""
    parent = {}
    client = genai.Client(api_key=KEY)
    examples = {
        "tools": [{"google_search": {}}],
        "safety_settings": [{"category": "HARM_CATEGORY_HARASSMENT"}],
    }
    for value in (examples.get(field, "text"), {"one": "two"}):
        try:
            config = models._GenerateContentConfig_to_mldev(
                client._api_client, {field: value}, parent
            )
        except (ValueError, TypeError, AttributeError):  # only Vertex has it, or the value is unfit
            continue
        return [("generationConfig", name) for name in config] + [(name,) for name in parent]
    return []


PLACES = sorted(
    {place for field in types.GenerateContentConfig.model_fields for place in place_of(field)}
)


def test_the_walk_finds_the_fields():
    assert {("tools",), ("labels",), ("generationConfig", "thinkingConfig")} < set(PLACES)
    assert len(PLACES) > 25


@pytest.mark.parametrize("place", [*PLACES, ("model",), ("contents",)], ids=".".join)
def test_each_sdk_field_moves_the_key_or_is_listed_with_a_reason(place):
    values = ["one", "two", 7, {"new_option": 1}, [{"new_option": 2}]]
    members = [{place[0]: {place[1]: each} if place[1:] else each} for each in values]
    keys = {key_of(ask(api=GEMINI) | each, GEMINI) for each in [*members, {}]}
    if reason := APIS[GEMINI].not_in_key.get(".".join(place)):
        assert len(keys) == 1
        assert len(reason) > 20
    else:
        assert len(keys) == len(values) + 1


@pytest.mark.parametrize("kind", [types.Part, types.Tool, types.FunctionDeclaration])
def test_each_field_of_a_part_and_of_a_tool_moves_the_key(kind):
    wrapped = {
        types.Part: lambda it: {"contents": [{"parts": [it]}]},
        types.Tool: lambda it: {"tools": [it]},
        types.FunctionDeclaration: lambda it: {"tools": [{"functionDeclarations": [it]}]},
    }[kind]
    names = {each for name, field in kind.model_fields.items() for each in (name, field.alias)}
    bodies = [wrapped({name: {"a": value}}) for name in names for value in (1, 2)]
    assert len({key_of(ask(api=GEMINI) | each, GEMINI) for each in bodies}) == len(bodies)
