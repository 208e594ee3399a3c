"""`resay diff` and `resay explain`, as processes."""

import asyncio
import json

from resay.cli.servers import free_port
from tests.support.bodies import ask, tool
from tests.support.keys import key_of
from tests.support.lab import eventually


def agent(system="a secret prompt", description="a secret tool", **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "tide?"}]
    return ask(messages=messages, tools=[tool("wind"), tool(description=description)], **more)


async def explain(lab, request, *options):
    ran = await lab.cli("explain", "-", "--json", *options, stdin=json.dumps(request).encode())
    facts = json.loads(ran.out)
    assert ran.code == (0 if facts["hit"] else 1)
    return facts


async def test_a_miss_is_explained_by_the_parts_that_differ(lab, client, provider):
    stored = await client.request(agent())
    await client.request(ask("something else"))
    digests = f"{lab.prefix}:recent:default:v1"

    async def digested():
        return await lab.redis.zcard(digests) == 2

    await eventually(digested)
    assert b"secret" not in b"".join(await lab.redis.zrange(digests, 0, -1))
    changed = json.dumps(agent("another", "another", seed=1)).encode()
    ran, hit, old, bypassed = await asyncio.gather(
        lab.cli("explain", "-", stdin=changed),
        explain(lab, agent(user="ann")),
        explain(lab, {"id": "1", "body": agent(), "cache": {"max_age_s": 0, "mode": "only"}}),
        explain(lab, agent(web_search_options={})),
    )
    assert ran.code == 1 and stored.cache.key in ran.out
    named = [each.split() for each in ran.out.splitlines()[-3:]]
    assert named == [["changed", "messages[0]"], ["added", "seed"], ["changed", "tools[get_tide]"]]
    assert (hit["hit"], hit["key"]) == (True, stored.cache.key)
    assert (old["reason"], old["calls_provider"]) == ("too_old", False)
    assert (bypassed["reason"], bypassed["calls_provider"]) == ("provider_tools", True)

    await lab.redis.delete(*await lab.keys("answer"))
    gone, elsewhere = await asyncio.gather(explain(lab, agent()), explain(lab, agent(), "-n", "b"))
    assert (gone["reason"], elsewhere["reason"], elsewhere["nearest"]) == ("gone", "absent", None)
    assert provider.calls == 2


async def test_content_behind_a_url_is_explained_with_the_way_to_cache_it(lab):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/chart.png"}}
    facts = await explain(lab, ask([image]))
    assert facts["reason"] == "remote_content"
    assert "cache.ttl_s" in facts["message"]


async def test_diff_works_offline_and_its_exit_code_says_whether_the_keys_differ(lab):
    files = {"a": {"id": "1", "body": agent()}, "same": agent(user="ann")}
    files |= {"other": agent(description="\x1b[2J\x9b"), "bad": {"id": "1", "body": {}, "n": 1}}
    for name, request in files.items():
        (lab.folder / name).write_text(json.dumps(request, indent=2))
    offline = {"RESAY_OPENAI_BASE_URL": "", "RESAY_REDIS_URL": f"redis://127.0.0.1:{free_port()}"}
    same, other, bad = await asyncio.gather(
        lab.cli("diff", "a", "same", "--json", **offline),
        lab.cli("diff", "a", "other", **offline),
        lab.cli("diff", "a", "bad", **offline),
    )
    facts = json.loads(same.out)
    assert (same.code, facts["key_b"], facts["in_key"]) == (0, key_of(agent()), [])
    reason = "bookkeeping; the model never sees it"
    assert facts["ignored"] == [{"path": "user", "b": "ann", "reason": reason}]
    assert other.code == 1 and "tools[get_tide].function.description" in other.out
    assert all(each.isprintable() for each in other.out.split("\n"))
    assert bad.code == 2 and "bad, line 1" in bad.err and "`n`" in bad.err
