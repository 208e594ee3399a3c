"""A provider with several endpoints, and one whose key or credit has gone."""

import asyncio
import json
from pathlib import Path

import pytest

from resay.cli.servers import free_port
from resay.core.errors import ConfigError
from resay.testing import Drop, Http, Say, default_script
from tests.support.bodies import (
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    ask,
    ask_many,
    continued,
    outcomes,
    tool_loop,
    with_tool,
)
from tests.support.lab import eventually
from tests.support.limited import LimitedScript, TokenBucket

BAD_KEY = Http({"error": {"message": "Incorrect API key", "code": "invalid_api_key"}}, 401)
NO_CREDIT = Http({"error": {"message": "Pay up", "type": "insufficient_quota"}}, 429)
BUSY = Http({"error": {"message": "Busy"}}, 503)


def with_second(lab, second, more="", of_provider=""):
    urls = {"openai": second.openai_url, "anthropic": second.url}
    table = '[providers.{0}]\n{2}\n[[providers.{0}.endpoints]]\nbase_url = "{1}"\n{3}\n'
    lab.configure("".join(table.format(*each, of_provider, more) for each in urls.items()))


@pytest.fixture
async def second(lab):
    with_second(lab, second := await lab.another_provider())
    return second


async def test_the_second_answers_for_a_first_that_is_down_under_the_same_key(lab, provider):
    nowhere = {"RESAY_OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}/v1"}
    message = json.dumps({"id": "1", "body": ask("0")}).encode()
    key = (await lab.cli("key", "-", stdin=message, **nowhere)).out.strip()
    with_second(lab, provider)
    worker, client = await lab.spawn(**nowhere), await lab.client()
    results = await ask_many(client, 60)
    assert outcomes(results) == ["miss"] * 60
    assert results[0].cache.key == key
    assert provider.calls == 60
    await worker.until(
        "resay_endpoint_problem", 1, provider="openai", endpoint="1", cause="failing"
    )
    assert await worker.metric("resay_endpoint_up", provider="openai", endpoint="2") == 1
    assert await worker.metric("resay_provider_paused") == 0
    assert outcomes(await ask_many(client, 60)) == ["hit"] * 60


async def test_an_endpoint_that_failed_is_left_out_and_then_tried_again(lab, provider, second):
    with_second(lab, second, "", "concurrency = 8")  # the most that begin before one has failed
    worker, client = await lab.worker(), await lab.client()
    provider.script = lambda _: Drop()
    assert outcomes(await ask_many(client, 100)) == ["miss"] * 100
    assert provider.calls < 40
    await worker.until("resay_endpoint_up", 0, provider="openai", endpoint="1")
    provider.script = default_script

    async def back():
        await asyncio.gather(*(client.request(ask(str(n)), cache="off") for n in range(4)))
        return await worker.metric("resay_endpoint_up", provider="openai") == 2

    await eventually(back)


async def test_calls_go_where_there_is_room(lab, provider, second):
    provider.script = slow = LimitedScript(TokenBucket(2), "requests")
    await lab.worker()
    assert outcomes(await ask_many(await lab.client(), 200)) == ["miss"] * 200
    assert 0 < len(slow.taken_at) < 50


async def test_each_endpoint_has_its_own_key_and_slots(lab, provider, second):
    (lab.folder / "two").write_text("sk-two\n")
    own = f'api_key_file = "{lab.folder}/two"\nheaders = {{ x-region = "west" }}\nconcurrency = 3'
    with_second(lab, second, own, 'concurrency = 2\nheaders = { x-title = "evals" }')
    await lab.worker(OPENAI_API_KEY="sk-one")
    provider.hold(), second.hold()
    results = asyncio.ensure_future(ask_many(await lab.client(), 20))
    await provider.wait_for_calls(2), await second.wait_for_calls(3)
    await lab.until_depth("dispatch.openai", 20 - 2 * 5)
    assert (provider.calls, second.calls) == (2, 3)
    provider.release(), second.release()
    await results
    names = ("authorization", "x-title", "x-region")
    assert list(map(provider.requests[0].headers.get, names)) == ["Bearer sk-one", "evals", None]
    assert list(map(second.requests[0].headers.get, names)) == ["Bearer sk-two", "evals", "west"]


@pytest.mark.parametrize("api", CONVERSATIONAL)
async def test_a_conversation_stays_on_its_endpoint(lab, provider, second, api):
    with_second(lab, second, of_provider="concurrency = 2")

    async def script(asked):
        await asyncio.sleep(0.01)
        return Say("done") if len(asked.results) == 3 else Say(calls=[("get_tide", {})])

    provider.script = second.script = script
    await lab.worker(), await lab.worker()
    client = await lab.client()
    await asyncio.gather(*(tool_loop(client, with_tool(str(n), api), api) for n in range(16)))
    at_first, at_second = ({asked.prompt for asked in each.requests} for each in (provider, second))
    assert at_first and at_second
    assert at_first.isdisjoint(at_second)


async def test_a_conversation_leaves_an_endpoint_that_fails(lab, provider, second):
    await lab.worker()
    client, asked = await lab.client(), ask()
    await client.request(asked)
    home, other = (provider, second) if provider.calls else (second, provider)
    home.script = lambda _: BUSY
    turn = [{"role": "assistant", "content": "pong"}, {"role": "user", "content": "And?"}]
    await client.request(ask(messages=asked["messages"] + turn))
    assert (home.calls, other.calls) == (2, 1)


async def answered_by_second(lab, provider, second, body, api):
    await lab.spawn()
    client, provider.script = await lab.client(), lambda _: BUSY
    first = await client.request(body, api=api)
    provider.script, provider.calls = default_script, 0
    return client, first


async def test_a_stored_response_is_continued_at_its_account(lab, provider, second):
    body = ask(api=RESPONSES)
    client, first = await answered_by_second(lab, provider, second, body, RESPONSES)
    hit = await client.request(body, api=RESPONSES)
    for n, earlier in enumerate([first, hit] * 5):
        follow_up = ask(str(n), RESPONSES, previous_response_id=earlier.body["id"])
        await client.request(follow_up, api=RESPONSES)
    assert (provider.calls, second.calls) == (0, 11)


async def test_signed_thinking_goes_to_its_account_even_while_that_fails(lab, provider, second):
    body = with_tool(api=MESSAGES, thinking={"type": "adaptive"})
    client, first = await answered_by_second(lab, provider, second, body, MESSAGES)
    second.then(Http(BUSY.body, 503, {"retry-after-ms": "1"}))
    for n in range(10):
        await client.request(continued(body, first, lambda _, n=n: str(n)), api=MESSAGES)
    assert (provider.calls, second.calls) == (0, 12)


async def test_a_file_that_resay_never_saw_is_the_first_accounts(lab, provider, second):
    await lab.worker()
    client = await lab.client()
    for n in range(10):
        parts = [{"type": "text", "text": str(n)}, {"type": "file", "file": {"file_id": "file-1"}}]
        await client.request(ask(parts))
    assert (provider.calls, second.calls) == (10, 0)


async def test_endpoints_of_one_account_stand_in_for_each_other(lab, provider, second):
    with_second(lab, second, 'account = "ours"', 'account = "ours"')
    await lab.worker()
    provider.script = lambda _: BUSY
    body = ask([{"type": "file", "file": {"file_id": "file-1"}}])
    assert (await (await lab.client()).request(body)).status == "ok"


async def test_a_pin_of_format_1_is_followed(lab, provider, second):
    pins = json.loads((Path(__file__).parents[1] / "data/format-1/pins.json").read_text())
    await lab.redis.mset({f"{lab.prefix}:{name}": value for name, value in pins.items()})
    await lab.worker()
    body = ask(api=RESPONSES, previous_response_id="resp_1")
    await (await lab.client()).request(body, api=RESPONSES, check=False)
    assert (provider.calls, second.calls) == (0, 1)


@pytest.fixture
def key_file(lab, provider):
    """The provider takes only the key `sk-good`."""
    lab.configure(f'providers.openai.api_key_file = "{lab.folder}/key"')
    good = "Bearer sk-good"
    provider.script = lambda a: default_script(a) if a.headers["authorization"] == good else BAD_KEY
    (lab.folder / "key").write_text("sk-revoked")
    return lab.folder / "key"


async def test_a_backlog_waits_for_a_key_that_works(lab, provider, key_file):
    workers = await asyncio.gather(lab.spawn(), lab.spawn())
    gateway, client = await lab.gateway(), await lab.client()
    backlog = asyncio.ensure_future(ask_many(client, 500))
    await lab.until_depth("dead", 3)
    await workers[0].until("resay_endpoint_problem", 1, cause="key_refused")

    told = await gateway.post(ask("meanwhile"))
    assert (told.status, json.loads(told.said)) == (401, BAD_KEY.body)
    assert "Incorrect API key" in (await lab.cli("send", "-p", "meanwhile")).out
    code, [failure] = await lab.doctor()
    assert code == 1
    assert "key_refused" in failure and "Incorrect API key" in failure
    assert "key refused" in (await lab.cli("stats")).out
    assert not backlog.done()
    # Each worker may fill its 64 slots before it hears the first refusal. Then only probes go.
    assert (refused := provider.calls) < 2 * 64 + 20

    key_file.write_bytes("sk-good\r\n".encode("utf-16"))
    errors = [each.error for each in await backlog if each.error]
    assert [(each.code, each.http_status) for each in errors] == [("provider_rejected", 401)] * 3
    assert await lab.depth("dead") == 3
    assert provider.calls - refused < 500 + 5
    assert await lab.doctor() == (0, [])
    assert not any(key in each.logs() for key in ("sk-good", "sk-revoked") for each in workers)


async def test_an_empty_account_that_is_filled_drains_by_itself(lab, client, provider):
    provider.script = lambda _: NO_CREDIT
    backlog = asyncio.ensure_future(ask_many(client, 50))
    await lab.until_depth("dead", 3)
    provider.script = default_script
    assert [each.error.code for each in await backlog if each.error] == ["out_of_quota"] * 3


async def test_with_only_gateway_callers_one_of_them_finds_that_it_is_over(lab, gateway, provider):
    provider.script = lambda _: NO_CREDIT
    assert [(await gateway.post(ask())).status for _ in range(10)] == [429] * 10
    assert provider.calls < 6
    assert await lab.depth("dead") == 3
    provider.script = default_script

    async def answered():
        return (await gateway.post(ask())).status == 200

    await eventually(answered)


async def test_a_request_that_is_always_refused_does_not_keep_the_outage_going(lab, provider):
    lab.configure("providers.openai.concurrency = 1")
    provider.script = lambda a: Http({}, 402) if a.prompt == "dear" else default_script(a)
    await lab.worker()
    client = await lab.client()
    for _ in range(3):
        await client.request(ask("dear"), check=False)
    dear = asyncio.ensure_future(client.request(ask("dear"), check=False))
    await provider.wait_for_calls(4)
    assert (await client.request(ask())).status == "ok"
    assert (await dear).error.code == "out_of_quota"


async def test_a_refused_key_costs_no_error_while_another_works(lab, provider, second):
    provider.script = lambda _: BAD_KEY
    worker = await lab.worker()
    assert outcomes(await ask_many(await lab.client(), 100)) == ["miss"] * 100
    assert await lab.depth("dead") == 0
    assert await worker.metric("resay_endpoint_problem", endpoint="1", cause="key_refused") == 1


async def test_a_key_file_that_is_being_written_leaves_the_last_key_in_use(lab, key_file):
    key_file.write_text("sk-good")
    worker, client = await lab.spawn(), await lab.client()
    key_file.write_text("")
    await eventually(lambda: "key file not read" in worker.logs())
    assert (await client.request(ask())).status == "ok"


@pytest.mark.parametrize(
    ("content", "words"), [(None, "No such file"), ("\n", "is empty"), ("a\nb", "more than a key")]
)
async def test_a_worker_does_not_start_with_a_bad_key_file(lab, key_file, content, words):
    key_file.unlink() if content is None else key_file.write_text(content)
    with pytest.raises(ConfigError, match=f"providers.openai names in api_key_file .*{words}"):
        await lab.worker()
