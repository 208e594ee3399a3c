"""`key`, `send`, `dead` and `doctor`, through the real command."""

import asyncio
import json

from resay.backends.broker.queues import Queues
from resay.cli.dead_queue import Choice, DeadQueue
from resay.cli.servers import free_port
from resay.testing import Http
from tests.support.bodies import ask
from tests.support.lab import eventually

REQUEST = {"id": "job-1", "body": ask()}


async def test_key_is_the_workers_key_and_a_bad_line_keeps_its_place(lab, client):
    key = (await client.request(ask())).cache.key
    (lab.folder / "one.json").write_text(json.dumps(REQUEST, indent=2), "utf-16")
    offline = {"RESAY_AMQP_URL": f"amqp://127.0.0.1:{free_port()}/"}
    assert await lab.cli("key", "one.json", **offline) == (0, f"{key}\n", "")
    lines = f'{json.dumps(REQUEST)}\r\n\r\n{{"id": "2"}}\r\n{json.dumps(REQUEST)}'
    code, out, err = await lab.cli("key", "-", stdin=lines.encode("utf-8-sig"))
    assert (code, out.splitlines()) == (1, [key, "", key])
    assert err.startswith("line 3: ")


async def test_send_prints_the_result_and_fails_on_an_error(lab, worker, provider):
    code, out, _ = await lab.cli("send", stdin=json.dumps(REQUEST).encode())
    assert (code, json.loads(out)["id"], json.loads(out)["status"]) == (0, "job-1", "ok")
    provider.then(Http({"error": {"message": "\x9b2J"}}, 400))
    code, out, _ = await lab.cli("send", "--prompt", "hello")
    assert (code, json.loads(out)["error"]["code"], "\x9b" in out) == (
        1,
        "provider_rejected",
        False,
    )


async def test_a_users_mistake_has_no_traceback(lab):
    nowhere = f"amqp://127.0.0.1:{free_port()}/"
    mistakes = [
        (["key", "missing.json"], {}, 2, "Cannot read missing.json"),
        (["worker"], {"RESAY_TTL_S": "soon"}, 2, "RESAY_TTL_S is 'soon'; use a number"),
        (["send", "-p", "x", "--timeout", "0.5"], {"RESAY_AMQP_URL": nowhere}, 1, "`resay up`"),
        (["dead", "list"], {"RESAY_AMQP_URL": nowhere}, 1, "cannot be reached"),
    ]
    runs = await asyncio.gather(*(lab.cli(*words, **env) for words, env, _, _ in mistakes))
    for ran, (_, _, code, cause) in zip(runs, mistakes, strict=True):
        assert (ran.code, cause in ran.err, "Traceback" in ran.err) == (code, True, False), ran.err


async def listed(lab):
    ran = await lab.cli("dead", "list", "--json")
    return sorted(map(json.loads, ran.out.splitlines()), key=lambda row: row["reason"])


async def test_dead_letters_can_be_looked_at_retried_and_dropped(lab, worker, provider):
    provider.then(Http({}, 501))
    await lab.publish(REQUEST)
    assert (await lab.result())["status"] == "error"
    await lab.publish(b"\x1b[2J not JSON")
    await lab.publish({"id": "job-2", "body": ask("two")}, reply_to="no-such-queue")
    await lab.until_depth("dead", 3)
    invalid, undelivered, failed = rows = await listed(lab)
    assert [row["reason"] for row in rows] == [
        "invalid_request",
        "no_reply_queue",
        "provider_error",
    ]

    shown = await lab.cli("dead", "show", invalid["letter"])
    assert "\\x1b[2J not JSON" in shown.out
    assert (await lab.cli("dead", "drop", "--all", stdin=b"n\n")).code == 1
    assert (await lab.cli("dead", "retry", failed["letter"], undelivered["letter"])).code == 0
    results = [await lab.result(), await lab.result()]
    assert {each["id"]: each["status"] for each in results} == {"job-1": "ok", "job-2": "ok"}
    assert provider.calls == 3
    assert (await lab.cli("dead", "drop", "--all", "--yes")).out == "Dropped 1 dead letter.\n"
    assert await lab.depth("dead") == 0


async def test_thirty_looks_lose_nothing_and_a_retry_has_no_old_count(lab, worker):
    for number in range(3):
        await lab.publish({"id": str(number)})
    await lab.until_depth("dead", 3)
    await worker.stop()
    await lab.until_consumers("requests", 0)
    before, queue = await listed(lab), DeadQueue(lab.broker(), Queues(lab.prefix))
    for _ in range(30):  # what each command does, without the cost of starting it
        await lab.until_depth("dead", 3)
        async with queue.letters(Choice()) as there:
            assert {letter.id async for letter in there} == {row["letter"] for row in before}
    await lab.until_depth("dead", 3)
    assert (await lab.cli("dead", "retry", "--all")).out == "Sent 3 dead letters again.\n"
    assert not (await lab.take("requests")).headers.get("x-delivery-count")


async def test_doctor_says_what_to_fix(lab):
    async def findings(**env):
        ran = await lab.cli("doctor", "--json", **env)
        return ran.code, {each["subject"]: each for each in json.loads(ran.out)}

    worker = await lab.worker()
    code, found = await findings()
    assert (code, found[lab.name("requests")]["level"]) == (0, "ok")
    assert "maxmemory" in found["Redis memory"]["fix"]

    await worker.stop()

    async def unconsumed():
        return (await lab.state("requests")).consumer_count == 0

    await eventually(unconsumed)
    away = f"127.0.0.1:{free_port()}"
    code, found = await findings(
        RESAY_REDIS_URL=f"redis://:pw@{away}", RESAY_OPENAI_BASE_URL=f"http://{away}/v1"
    )
    failed = {subject for subject, each in found.items() if each["level"] == "fail"}
    assert (code, failed) == (1, {lab.name("requests"), "Redis", "provider openai"})
    assert all(found[subject]["fix"] for subject in failed)
    assert "pw@" not in str(found)
