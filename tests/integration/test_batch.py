"""`resay batch`, as a process, on real servers."""

import asyncio
import gzip
import json
import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from anthropic.types.messages import MessageBatchIndividualResponse

from resay.cli.servers import free_port
from resay.testing import Http, Say, default_script
from tests.support.bodies import EMBEDDINGS, GEMINI, MESSAGES, ask
from tests.support.jobs import batch, line, output, said, start_batch, write
from tests.support.lab import eventually

REJECTION = {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}


async def test_each_kind_of_line_gets_its_own_kind_of_result(lab, worker, provider):
    provider.script = lambda a: Http(REJECTION, 400) if a.prompt == "bad" else default_script(a)
    long_id = "é" * 300
    write(
        lab,
        [
            line("chat", stream=True),
            line(long_id, "long"),
            line("chat-bad", "bad"),
            line("chat-refused", background=True) | {"url": "/v1/responses"},
            {"custom_id": "vector", "url": "/v1/embeddings", "body": ask("x", EMBEDDINGS)},
            {"custom_id": "claude", "params": ask("hello", MESSAGES)},
            {"custom_id": "claude-bad", "params": ask("bad", MESSAGES)},
            {"id": "ours", "namespace": "mine", "body": ask()},
        ],
    )
    ran, report = await batch(lab)
    results = output(lab)
    assert (ran.code, report["answered"], report["failed"]) == (1, 5, 3)
    assert (said(results["chat"]), said(results[long_id])) == ("You said: chat", "You said: long")
    assert results["chat"].keys() == {"id", "custom_id", "response", "error"}
    assert results["vector"]["response"]["body"]["data"][0]["embedding"]
    assert results["chat-bad"]["response"]["status_code"] == 400
    assert results["chat-refused"]["error"]["code"] == "unsupported"
    good, bad = (MessageBatchIndividualResponse(**results[n]) for n in ("claude", "claude-bad"))
    assert good.result.message.content[0].text == "You said: hello"
    assert bad.result.error.error.message == "no"
    assert (results["ours"]["status"], results["ours"]["cache"]["outcome"]) == ("ok", "miss")
    assert "line 3: provider_rejected" in ran.err

    provider.script, calls = default_script, provider.calls
    ran, report = await batch(lab)
    assert (report["earlier"], report["answered"], provider.calls - calls) == (5, 2, 2)
    assert output(lab).keys() == results.keys()
    assert said(output(lab)["chat-bad"]) == "You said: bad"


async def test_bad_lines_are_named_and_the_rest_go_on_until_they_are_mended(lab, worker, provider):
    misplaced, unknown = line("c") | {"tools": []}, line("d") | {"url": "/v1/\x1b[2Jimages"}
    write(lab, [line("a"), '{"custom_id": "b", ', "", line("a", "x"), misplaced, unknown, "[]"])
    ran, report = await batch(lab)
    problems = {each["line"]: each["message"] for each in report["problems"]}
    assert (ran.code, list(output(lab)), list(problems)) == (1, ["a"], [2, 4, 5, 6, 7])
    assert "not JSON" in problems[2] and "on line 1 too" in problems[4] and "tools" in problems[5]
    assert "line 6: " in ran.err and "\x1b" not in ran.err

    write(lab, [line("a"), line("b")])
    ran, report = await batch(lab)
    assert (ran.code, list(output(lab)), provider.calls) == (0, ["a", "b"], 2)


@pytest.mark.parametrize("mode", ["use", "off"])
async def test_the_output_answers_the_input_as_it_now_stands(lab, worker, provider, mode):
    def ordered(*names):
        schema = {"type": "object", "properties": {name: {} for name in names}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return line("schema", tools=tools)

    write(lab, [line("same"), line("edited"), line("removed"), ordered("why", "verdict")])
    await batch(lab, "--cache", mode)
    first = output(lab)
    write(lab, [line("same"), line("edited", "new"), line("added"), ordered("verdict", "why")])
    _, foretold = await batch(lab, "--cache", mode, "--dry-run")
    assert (foretold["earlier"], foretold["would_call"], output(lab)) == (1, 3, first)
    ran, report = await batch(lab, "--cache", mode)
    assert (ran.code, report["earlier"], report["not_in_input"], provider.calls) == (0, 1, 3, 7)
    assert output(lab).keys() == {"same", "edited", "added", "schema"}
    assert said(output(lab)["edited"]) == "You said: new"
    assert output(lab, "out.jsonl.replaced") | {"same": output(lab)["same"]} == first
    assert (await batch(lab, "--cache", mode))[1]["earlier"] == 4


@pytest.mark.parametrize("mode", ["use", "off"])
async def test_the_summary_counts_unfit_answers_by_reason(lab, worker, provider, mode):
    provider.script = lambda asked: Say({"cut": '{"a": ', "mute": ""}.get(asked.prompt, "{}"))
    as_json = {"response_format": {"type": "json_object"}}
    write(
        lab, [line(str(n), text, **as_json) for n, text in enumerate(["ok", "cut", "cut", "mute"])]
    )
    _, report = await batch(lab, "--cache", mode)
    assert report["unfit"] == {"truncated": 2, "empty": 1}
    resumed = await lab.cli("batch", "in.jsonl", "-o", "out.jsonl", "--cache", mode)
    assert "3 of the answers may be unfit to use: 1 empty, 2 truncated." in resumed.out
    assert "with a new output file" in resumed.out

    provider.script = lambda _: Say("{}")
    again = await lab.cli("batch", "in.jsonl", "-o", "new.jsonl", "--cache", mode)
    assert "unfit" not in again.out and provider.calls == 4 + (3 if mode == "use" else 4)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
async def test_it_resumes_with_no_line_lost_doubled_or_paid_again(lab, worker, provider, how):
    gate = asyncio.Event()

    async def stall_after_forty(asked):
        if provider.calls > 40:
            await gate.wait()
        return default_script(asked)

    provider.script, names = stall_after_forty, [f"q{n}" for n in range(100)]
    write(lab, map(line, names))
    options = ("--cache", "off", "--concurrency", "10")  # only the ids can prevent a second call
    child = await start_batch(lab, *options)
    await eventually(lambda: provider.calls > 40 and (lab.folder / "out.jsonl").stat().st_size, 60)
    child.send_signal(how)
    assert await child.wait() == (130 if how == signal.SIGINT else -how)
    gate.set()

    ran, report = await batch(lab, *options)
    assert ran.code == 0 and 0 < report["earlier"] <= 40
    answers = {name: said(result) for name, result in output(lab).items()}
    assert answers == {name: f"You said: {name}" for name in names}
    assert Counter(asked.prompt for asked in provider.requests) == Counter(names)
    assert await lab.depth("dead") == 0


async def test_a_dry_run_foretells_the_calls_of_a_job_with_samples(lab, client, provider):
    await client.request(ask("known"))
    write(lab, [line("a", "known"), line("b", "new"), line("twin", "new")])
    options = ("--samples", "2", "--sample", "0")
    ran, report = await batch(lab, "--dry-run", *options)
    assert (ran.code, report["cached"], report["would_call"], report["twins"]) == (0, 1, 3, 2)
    assert provider.calls == 1 and not list(lab.folder.glob("out*"))

    provider.script = lambda _: Say(os.urandom(8).hex())
    ran, report = await batch(lab, *options)
    answers = {name: said(result) for name, result in output(lab).items()}
    assert (ran.code, provider.calls, report["hits"], len(answers)) == (0, 4, 3, 6)
    assert answers["a#0"] == "You said: known"
    assert answers["b#0"] == answers["twin#0"] != answers["b#1"] == answers["twin#1"]


async def test_max_cost_holds_over_all_runs_and_needs_a_price(lab, provider):
    lab.configure('[providers.openai.prices."gpt-4o-mini"]\ninput = 50000')  # a dollar an answer
    await lab.worker()
    write(lab, priced := [line(f"q{n}") for n in range(8)])
    provider.hold()
    killed = await start_batch(lab, "--max-cost", "3")
    record = lab.folder / "out.jsonl.resay-job"

    def noted_as_in_flight():
        with closing(sqlite3.connect(record)) as database:
            return b"q0" in database.execute("SELECT state FROM state").fetchone()[0]

    await provider.wait_for_calls(1, 60)
    await eventually(noted_as_in_flight)
    killed.kill()  # with one call under way, which the next run must count
    await killed.wait()
    provider.release()
    for budget, calls in (("3", 3), ("5", 5)):
        ran, report = await batch(lab, "--max-cost", budget)
        assert (ran.code, report["stopped"], provider.calls) == (1, "max_cost", calls)
        assert report["dollars_spent_by_job"] == len(output(lab)) == calls
    write(lab, priced + [line(name, model="unheard-of") for name in "xyz"])
    ran, report = await batch(lab, "--max-cost", "100", "--concurrency", "1")
    assert (ran.code, report["stopped"], report["left"]) == (1, "unknown_price", 2)


async def test_anthropics_own_body_as_windows_saves_it_is_read_from_a_pipe(lab, worker):
    requests = [{"custom_id": name, "params": ask(name, MESSAGES)} for name in ("é", "b")]
    text = json.dumps({"requests": requests}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    ran = await lab.cli("batch", "-", "-o", "out.jsonl", stdin=text.encode("utf-16"))
    assert (ran.code, ran.out.splitlines()[0]) == (0, "2 of 2 requests answered in out.jsonl.")
    assert output(lab)["é"]["result"]["message"]["content"][0]["text"] == "You said: é"


async def test_without_a_worker_it_says_so_and_queues_at_low_priority(lab):
    write(lab, [line("a")])
    ran, report = await batch(lab, "--timeout", "1")
    assert (ran.code, report["stopped"], report["left"]) == (1, "timeout", 1)
    assert "No worker is consuming" in ran.err
    message = await lab.take("requests")
    assert message.priority < 5 and json.loads(message.body)["id"].endswith("-a")


async def test_mistakes_end_with_a_message_and_overwrite_nothing(lab):
    write(lab, [line("a")])
    before = (lab.folder / "in.jsonl").read_bytes()
    away = {"RESAY_AMQP_URL": f"amqp://127.0.0.1:{free_port()}/"}
    runs = await asyncio.gather(
        lab.cli("batch", "in.jsonl", "-o", "out.jsonl", **away),
        lab.cli("batch", "in.jsonl", "-o", "in.jsonl"),
        lab.cli("batch", "missing.jsonl", "-o", "out.jsonl"),
        lab.cli("batch", "in.jsonl", "-o", "no/such/folder"),
    )
    causes = ("RESAY_AMQP_URL", "Choose another output", "Cannot read missing", "Cannot write no/")
    for ran, cause in zip(runs, causes, strict=True):
        assert ran.code == 2 and cause in ran.err and "Traceback" not in ran.err
    assert (lab.folder / "in.jsonl").read_bytes() == before
    assert {each.name for each in lab.folder.iterdir()} == {"in.jsonl", "resay.toml"}


async def test_other_providers_lines_and_untidy_ones_are_answered(lab, worker, provider):
    provider.script = lambda a: Http(REJECTION, 400) if a.prompt == "bad" else default_script(a)
    gemini = {"contents": ask("g", GEMINI)["contents"]}
    bedrock = ask("b", MESSAGES, anthropic_version="bedrock-2023-05-31")
    lines = [
        {"key": "g", "request": gemini},
        {"key": "g-bad", "request": {"contents": ask("bad", GEMINI)["contents"]}},
        {"recordId": "b", "modelInput": bedrock},
        line("n") | {"custom_id": 70, "expected": "yes"},
        ask("bare", MESSAGES),
    ]
    text = "\n".join(map(json.dumps, lines))
    (lab.folder / "in.jsonl").write_bytes(gzip.compress(text.encode()))
    for _ in range(2):
        _, report = await batch(lab, "--model", "gemini-2.5-flash")
        assert (report["answered"] + report["earlier"], report["bad_lines"]) == (4, 0)
    written = map(json.loads, (lab.folder / "out.jsonl").read_text().splitlines())
    by_id = {e.get("key") or e.get("recordId") or e.get("custom_id") or e["id"]: e for e in written}
    assert by_id["g"]["response"]["candidates"] and by_id["g-bad"]["error"]["message"] == "no"
    assert (by_id["b"]["modelInput"], by_id["b"]["modelOutput"]["type"]) == (bedrock, "message")
    assert (said(by_id[70]), by_id["5"]["api"]) == ("You said: n", MESSAGES)
    assert not any("anthropic_version" in each.body for each in provider.requests)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            b"id,text\n" + b'1,"{a}"\n' * 3000,
            "like a CSV table, and not like JSON. For a table, use",
        ),
        (b"PAR1\0\n\n", "like a Parquet table"),
        (b"<html>\n<body>\n", "like HTML or XML"),
        (b"Dear team\nHello\n", "like plain text"),
        (b"\x89PNG\0\0\1\xff", "like a binary file"),
    ],
    ids=range(5),
)
async def test_a_file_of_another_kind_gets_one_line(lab, content, words):
    (lab.folder / "in.jsonl").write_bytes(content)
    ran, _ = await batch(lab)
    assert (ran.code, len(ran.err.splitlines()), words in ran.err) == (2, 1, True)


async def test_send_and_key_take_a_bare_body(lab, worker):
    for api in ("openai.chat", MESSAGES, GEMINI):
        body = json.dumps(ask(api=api), indent=2).encode()
        result = json.loads((await lab.cli("send", stdin=body)).out)
        assert (result["api"], result["status"]) == (api, "ok")
        assert (await lab.cli("key", "-", stdin=body)).out.strip() == result["cache"]["key"]
