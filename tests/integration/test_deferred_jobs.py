"""`resay batch --within`, its quote, and `resay send --within`."""

import asyncio
import json
import re
import signal

import pytest

from resay.testing import Say
from tests.support.bodies import MESSAGES, ask
from tests.support.jobs import batch, line, output, said, start_batch, write
from tests.support.lab import eventually
from tests.support.waiting import quick, until_cleaned_up, until_lines

INSTRUCTION = "Sort the ticket by the rules. " * 400


@pytest.fixture(params=["servers", "embedded"])
def start(request, lab):
    async def start(toml=None):
        lab.configure(toml or quick(), lease_s=0.5)
        await lab.worker() if request.param == "servers" else lab.embed()

    return start


def tickets(count, **more):
    bodies = (ask(f"ticket {n}", MESSAGES, **more) for n in range(count))
    return [{"custom_id": f"t{n}", "params": each} for n, each in enumerate(bodies)]


async def test_a_job_is_one_batch_however_few_it_has_in_flight(lab, start, provider):
    await start(quick().replace("0.1", "0.4"))
    write(lab, [line("é" * 300), *(line(f"q{n}") for n in range(199))])
    ran, report = await batch(lab, "--within", "12h", "--concurrency", "4")
    assert (ran.code, report["answered"], said(output(lab)["q7"])) == (0, 200, "You said: q7")
    assert [len(each.lines) for each in provider.batches.made] == [200]
    assert report["dollars_spent"] == pytest.approx(provider.bill.dollars)
    assert report["dollars_saved_by_waiting"] == pytest.approx(provider.bill.dollars)
    await until_cleaned_up(provider)


async def test_a_job_learns_from_the_workers_that_its_namespace_can_wait(lab, provider):
    lab.configure(quick().replace("0.1", "0.4") + "[namespaces.default]\nwithin_s = 3600")
    await lab.worker()
    lab.configure()
    write(lab, [line(f"q{n}") for n in range(50)])
    assert (await batch(lab, "--concurrency", "2"))[0].code == 0
    assert [len(each.lines) for each in provider.batches.made] == [50]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("ends_meanwhile", [False, True])
async def test_the_same_command_picks_up_its_batch(lab, start, provider, how, ends_meanwhile):
    await start()
    write(lab, tickets(30))
    provider.batches.stall_after = 0
    child = await start_batch(lab, "--within", "12h")
    await until_lines(provider, 30)
    await asyncio.sleep(0.6)
    child.send_signal(how)
    await child.wait()
    assert {each.state for each in provider.batches.made} == {"in_progress"}
    asyncio.get_running_loop().call_later(0 if ends_meanwhile else 3, provider.batches.finish)
    await asyncio.sleep(ends_meanwhile)
    ran, report = await batch(lab, "--within", "12h")
    assert (ran.code, len(output(lab)), provider.calls_by_tier) == (0, 30, {"batch": 30})
    assert report["dollars_spent_by_job"] == pytest.approx(provider.bill.dollars)
    if "RESAY_CACHE_FILE" not in lab.env:
        assert await lab.depth("dead") == 0
    await until_cleaned_up(provider)


@pytest.mark.parametrize("lines", [tickets(5), [line(f"q{n}") for n in range(5)]])
async def test_a_kill_between_creating_a_batch_and_recording_it(lab, provider, lines):
    lab.configure(quick(), lease_s=0.5)
    lab.embed()
    write(lab, lines)

    async def kill():
        provider.batches.on_create = None
        child.kill()
        await child.wait()

    provider.batches.on_create = kill
    child = await start_batch(lab, "--within", "12h")
    await child.wait()
    ran, _ = await batch(lab, "--within", "12h")
    assert (ran.code, len(output(lab)), provider.calls) == (0, 5, 5)
    await until_cleaned_up(provider)


async def test_a_stopped_job_says_how_to_cancel_its_batch(lab, start, provider, capfd):
    await start()
    write(lab, tickets(5))
    provider.batches.stall_after = 0
    child = await start_batch(lab, "--within", "12h")
    await until_lines(provider, 5)
    await asyncio.sleep(0.5)
    child.send_signal(signal.SIGINT)
    assert await child.wait() == 130
    command = re.search("To cancel them: resay (.*)", capfd.readouterr().err)[1]
    assert (await lab.cli(*command.split())).code == 0
    await eventually(lambda: provider.batches.made[0].state == "cancelled")
    assert provider.calls == 0

    provider.batches.finish()
    assert (await batch(lab, "--within", "12h"))[0].code == 0
    assert provider.calls_by_tier == {"batch": 5}


async def test_progress_shows_the_batches_that_are_out(lab, start, provider, capfd):
    await start()
    write(lab, [line(f"q{n}") for n in range(5)])
    provider.batches.stall_after, shown = 2, []
    await start_batch(lab, "--within", "12h")
    await eventually(lambda: shown.append(capfd.readouterr().err) or "go live" in "".join(shown))
    assert re.search(r"1 batch out, 2 done there, the rest go live at \d\d:\d\d", "".join(shown))


async def test_max_cost_holds_for_batches(lab, start, provider):
    await start()
    provider.bill.counts_tokens, provider.script = True, lambda _asked: Say("word " * 80)
    write(lab, tickets(60))
    _, report = await batch(lab, "--within", "12h", "--max-cost", "0.01")
    assert (report["stopped"], report["failed"]) == ("max_cost", 0)
    assert 0.008 < provider.bill.dollars < 0.012
    ran, _ = await batch(lab, "--within", "12h")
    assert (ran.code, len(output(lab)), provider.calls) == (0, 60, 60)


@pytest.mark.parametrize("within", [(), ("--within", "12h")])
async def test_the_bill_is_inside_the_quote(lab, start, provider, within):
    await start(quick().replace("0.1", "0.4"))
    provider.bill.counts_tokens, provider.script = True, lambda _asked: Say("word " * 20)
    write(lab, tickets(100, system=INSTRUCTION))
    _, quote = await batch(lab, "--dry-run", *within)
    words = (await lab.cli("batch", "in.jsonl", "--dry-run", *within)).out
    assert re.search(r"cost \$\S+ to \$\S+ now, and \$\S+ to \$\S+ within", words)
    assert (provider.calls, quote["most_output_tokens"]) == (0, 10_000)
    assert quote["input_tokens"] == pytest.approx(300_000, rel=0.02)

    _, report = await batch(lab, *within)
    low, high = quote["dollars_within" if within else "dollars_now"]
    assert low < provider.bill.dollars < high / 5
    assert report["dollars_spent"] == pytest.approx(provider.bill.dollars)
    assert (provider.bill.cache_writes, report["dollars_saved_by_prompt_cache"] > 0.7) == (1, True)
    assert (await batch(lab, "--dry-run"))[1]["dollars_now"] == [0, 0]


async def test_send_gives_its_requests_to_one_batch(lab, start, provider):
    await start(quick().replace("0.1", "0.4"))
    write(lab, [{"id": name, "body": ask(name)} for name in "abc"])
    ran = await lab.cli("send", "in.jsonl", "--within", "30m")
    results = list(map(json.loads, ran.out.splitlines()))
    assert [(e["id"], e["usage"]["tier"]) for e in results] == [(n, "batch") for n in "abc"]
    assert len(provider.batches.made) == 1


@pytest.mark.parametrize("time", ["soon", "-5m", "8d", "1e9", ""])
async def test_a_bad_time_is_named(lab, time):
    ran = await lab.cli("send", "-p", "ping", "--within", time)
    assert (ran.code, "--within" in ran.err) == (2, True)
