"""Stopping begins nothing new, keeps what is paid for, and drops nothing in silence."""

import asyncio
import os
import signal
import sys

import pytest

from resay.testing import Http, Say
from tests.integration.test_batch import batch, line, output, write
from tests.support.bodies import ask
from tests.support.lab import RESAY, eventually, run_program
from tests.support.project import ASK

FOUR_AT_ONCE = "providers.openai.concurrency = 4"
BATCH = [*RESAY, "batch", "in.jsonl", "-o", "out.jsonl"]
THREADS = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(20) as pool:
    list(pool.map(say, map(str, range(20))))
"""
SUBMIT = """
import resay, time
def submit(client, count):
    for n in range(count):
        client.submit({"model": "m", "messages": [{"role": "user", "content": str(n)}]}, id=str(n))
"""


class Running:
    def __init__(self, child, log):
        self.child, self.log = child, log

    async def ctrl_c(self, until):
        self.child.send_signal(signal.SIGINT)
        await eventually(lambda: until in self.log.read_text())

    async def ended(self):
        await asyncio.wait_for(self.child.wait(), 60)
        return self.log.read_text()


async def start(lab, *command):
    with (log := lab.folder / "stderr").open("wb") as file:
        child = await asyncio.create_subprocess_exec(
            *command, env=os.environ | lab.env, cwd=lab.folder, stderr=file, start_new_session=True
        )

    async def end():
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)
            await child.wait()

    lab.stack.push_async_callback(end)
    return Running(child, log)


async def four_in_flight(lab, *command):
    lab.provider.hold()
    running = await start(lab, *command)
    await lab.provider.wait_for_calls(4, 60)
    return running


@pytest.fixture
def embedded(lab):
    lab.embed()
    lab.configure(FOUR_AT_ONCE)
    return lab


async def test_a_batch_on_a_cache_file_finishes_its_calls_and_begins_no_more(embedded, provider):
    write(embedded, [line(f"q{n}") for n in range(40)])
    running = await four_in_flight(embedded, *BATCH)
    await running.ctrl_c(until="Stopping")
    await asyncio.sleep(6)  # longer than a batch on the service waits
    provider.release()
    assert "Dropped" not in await running.ended()
    assert (running.child.returncode, provider.calls, len(output(embedded))) == (130, 4, 4)
    _, report = await batch(embedded)
    assert (report["earlier"], report["answered"], provider.calls) == (4, 36, 40)


async def test_a_second_ctrl_c_drops_the_calls_and_counts_them(embedded, provider):
    write(embedded, [line(f"q{n}") for n in range(40)])
    running = await four_in_flight(embedded, *BATCH)
    await running.ctrl_c(until="Stopping")
    await running.ctrl_c(until="Dropped 4 calls in flight")
    assert (await running.child.wait(), provider.calls) == (130, 4)


async def test_a_batch_on_the_service_withdraws_its_waiting_lines(lab, provider):
    lab.configure(FOUR_AT_ONCE)
    worker = await lab.worker()
    write(lab, [{"id": f"q{n}", "namespace": f"n{n % 2}", "body": ask(f"q{n}")} for n in range(40)])
    running = await four_in_flight(lab, *BATCH)
    await eventually(lambda: lab.depth("dispatch.openai"))
    await running.ctrl_c(until="Stopping")
    await eventually(lambda: worker.metric("resay_errors_total", code="cancelled"))
    provider.release()
    await running.ended()
    assert provider.calls == len(output(lab)) == 4
    ran, report = await batch(lab)
    assert (ran.code, report["answered"], provider.calls) == (0, 36, 40)


@pytest.mark.parametrize("client", ["async", "sync"])
async def test_a_map_that_is_left_withdraws_its_requests(lab, provider, client):
    lab.configure(FOUR_AT_ONCE)
    worker, gate = await lab.worker(), asyncio.Event()
    script = provider.script

    async def only_the_first(asked):
        if asked.prompt != "0":
            await gate.wait()
        return script(asked)

    provider.script = only_the_first
    code = """
import asyncio, resay
bodies = [{"model": "m", "messages": [{"role": "user", "content": str(n)}]} for n in range(40)]
async def main():
    async with resay.connect() as client:
        async for result in client.map(bodies):
            break
"""
    code += {
        "async": "asyncio.run(main())",
        "sync": "with resay.connect_sync() as client: next(results := client.map(bodies))",
    }[client]
    ran = await run_program(sys.executable, "-c", code, env=os.environ | lab.env)
    assert (ran.code, ran.err) == (0, "")
    await eventually(lambda: worker.metric("resay_errors_total", code="cancelled"))
    gate.set()
    for queue in ("requests", "dispatch.openai"):
        await lab.until_depth(queue, 0)
    assert provider.calls <= 5


@pytest.mark.parametrize("program", ["waits for its threads", "ends at once"])
async def test_resay_run_finishes_its_calls_and_begins_no_more(embedded, provider, program):
    at_once = "import signal; signal.signal(2, signal.SIG_DFL)\n" * (program == "ends at once")
    command = ("run", sys.executable, "-c", ASK + at_once + THREADS)
    running = await four_in_flight(embedded, *RESAY, *command)
    await asyncio.sleep(1)  # for the other threads' requests
    await running.ctrl_c(until="Waiting for 4 paid calls" if at_once else "")
    await asyncio.sleep(1)
    provider.release()
    assert "Dropped" not in await running.ended()
    assert provider.calls == 4
    assert "20 requests, 4 hits" in (await embedded.cli(*command)).err


async def test_resay_run_reports_what_another_ctrl_c_drops(embedded, provider):
    code = ASK + "import signal; signal.signal(2, signal.SIG_DFL)" + THREADS
    running = await four_in_flight(embedded, *RESAY, "run", sys.executable, "-c", code)
    await running.ctrl_c(until="Waiting for 4 paid calls")
    await running.ctrl_c(until="resay: Dropped 4 calls in flight")
    assert "Traceback" not in await running.ended()


@pytest.mark.parametrize(
    "code",
    [
        "with resay.connect_sync() as client: submit(client, 300)",
        "submit(client := resay.connect_sync(), 300)",
        "with resay.connect_sync() as client: submit(client, 300), 1 / 0",
    ],
    ids=["close", "exit", "an error"],
)
async def test_closing_waits_for_submitted_jobs(embedded, provider, code):
    script = provider.script
    provider.script = lambda asked: asyncio.sleep(0.02, script(asked))
    named = provider.openai_url.replace("127.0.0.1", "localhost")  # which takes a thread to look up
    env = os.environ | embedded.env | {"RESAY_OPENAI_BASE_URL": named}
    await run_program(sys.executable, "-c", SUBMIT + code, env=env)
    client = await embedded.client()
    results = [await client.result(str(n), timeout=0) for n in range(300)]
    assert (results[-1].text, provider.calls) == ("You said: 299", 300)


async def test_closing_raises_if_jobs_cannot_begin(embedded, provider):
    embedded.configure(FOUR_AT_ONCE, drain_s=1)
    provider.script = lambda _: Http({"error": {"code": "invalid_api_key"}}, 401)
    code = SUBMIT + "with resay.connect_sync() as client: submit(client, 30)"
    ran = await run_program(sys.executable, "-c", code, env=os.environ | embedded.env)
    assert ran.code == 1 and "submitted jobs could not begin for 1 s" in ran.err


@pytest.mark.parametrize(
    "code",
    [
        "with resay.connect_sync() as client: submit(client, 30)",
        "with resay.connect_sync() as client: submit(client, 30), time.sleep(60)",
        "submit(client := resay.connect_sync(), 30), time.sleep(60)",
    ],
    ids=["while it closes", "in the block", "with no block"],
)
async def test_ctrl_c_in_a_program_leaves_the_jobs_that_have_not_begun(embedded, provider, code):
    running = await four_in_flight(embedded, sys.executable, "-c", SUBMIT + code)
    await asyncio.sleep(0.5)
    await running.ctrl_c(until="Waiting for 4 paid calls")
    provider.release()
    assert "Left 26 submitted jobs undone" in await running.ended()
    assert provider.calls == 4


async def test_closing_tells_of_results_that_a_full_disk_did_not_take(embedded, provider):
    provider.script = lambda _: Say(os.urandom(20_000).hex())
    code = SUBMIT + "with resay.connect_sync() as client: submit(client, 30)"
    limited = ("sh", "-c", 'ulimit -f 400; exec "$@"', "-", sys.executable, "-c", code)
    ran = await run_program(*limited, env=os.environ | embedded.env)
    assert "The cache file did not take the results of" in ran.err
