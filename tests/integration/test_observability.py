import json

from resay.testing import Http
from tests.support.bodies import ask, with_tool


async def test_metrics_count_what_was_spent_and_saved(client, provider, worker):
    provider.then(Http({}, 503, {"retry-after-ms": "1"}))
    miss, *_ = [await client.request(with_tool()) for _ in range(3)]
    await worker.until("resay_requests_total", 3)  # a result is counted after it is published
    expected = {
        ("resay_requests_total", ("outcome", "miss"), ("api", "openai.chat")): 1,
        ("resay_requests_total", ("outcome", "hit"), ("provider", "openai")): 2,
        ("resay_hit_duration_seconds_count",): 2,
        ("resay_provider_duration_seconds_count",): 2,
        ("resay_provider_errors_total", ("code", "provider_error")): 1,
        ("resay_provider_retries_total",): 1,
        ("resay_provider_calls_in_flight",): 0,
        ("resay_tokens_spent_total", ("type", "input")): 20,
        ("resay_tokens_saved_total", ("type", "output")): 20,
        ("resay_dollars_spent_total",): miss.usage.cost_usd,
        ("resay_dollars_saved_total",): 2 * miss.usage.cost_usd,
        ("resay_tool_call_ids_total", ("form", "tagged")): 3,
        ("resay_cache_up",): 1,
    }
    assert {key: await worker.metric(key[0], **dict(key[1:])) for key in expected} == expected
    assert await worker.status("/healthz") == 200


async def test_no_label_holds_what_a_publisher_sent(lab, client, worker):
    await client.request(ask(model="sneaky"), namespace="sneaky", id="sneaky")
    for members in ({"api": "sneaky"}, {"provider": "sneaky"}, {"sneaky": 1}):
        await lab.publish({"id": "1", "body": ask(), **members})
        await lab.result()
    assert "sneaky" not in str(await worker.samples())


async def test_logs_are_json_with_no_prompt_and_no_credential(lab, provider):
    worker = await lab.spawn(RESAY_LOG_LEVEL="debug", OPENAI_API_KEY="sk-SECRET-KEY")
    client = await lab.client()
    provider.then(Http({"error": {"message": "I dislike SECRET PROMPT"}}, 400))
    for _ in range(3):
        await client.request(ask("SECRET PROMPT"), id=None, namespace="a\n\x1b[2Jb", check=False)
    await lab.publish(b"SECRET PROMPT")
    await lab.publish({"id": "1", "body": ask("SECRET PROMPT")}, reply_to="no-such-queue")
    await lab.until_depth("dead", 2)
    assert await worker.process.stop() == 0
    lines = list(map(json.loads, worker.logs().splitlines()))
    assert [line["outcome"] for line in lines if "outcome" in line][:3] == ["error", "miss", "hit"]
    assert not any(secret in worker.logs() for secret in ("SECRET", "guest", "\x1b"))


async def test_reads_of_one_loop_turn_share_a_round_trip(lab, client):
    async def reads():
        return (await lab.redis.info("stats"))["total_reads_processed"]

    await client.request(ask())
    before = await reads()
    sharing = client.map([ask()] * 500, concurrency=250, cache={"sample": 0})
    results = [result async for result in sharing]
    assert {result.cache.outcome for result in results} == {"hit"}
    assert await reads() - before < 250
