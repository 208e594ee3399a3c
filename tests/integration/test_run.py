"""`resay run`, as its user meets it."""

import asyncio
import json
import os
import pty
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from resay.testing import Http
from tests.support.lab import eventually
from tests.support.project import ASK, Project, counting

THRICE = 'print([say("ping") for _ in range(3)])'


async def test_a_second_run_gets_the_same_different_answers_for_nothing(project):
    first, second = [await project.run(THRICE) for _ in range(2)]
    assert first.out == second.out == "['answer 0', 'answer 1', 'answer 2']\n"
    hosts = f"The answers are from {project.provider.url.removeprefix('http://')} (3).\n"
    assert first.err == "resay: 3 requests, 0 hits, $0.000027 spent, $0.00 saved.\n" + hosts
    assert second.err == "resay: 3 requests, 3 hits, $0.00 spent, $0.000027 saved.\n" + hosts
    assert (await project.run(THRICE, "--sample", "1")).out == str(["answer 1"] * 3) + "\n"
    assert project.provider.calls == 3


@pytest.mark.parametrize(("ttl_s", "calls"), [(None, 1), ("604800", 2)])
async def test_an_answer_expires_only_if_a_lifetime_is_given(project, ttl_s, calls):
    await project.run('say("ping")', RESAY_TTL_S=ttl_s)
    with closing(sqlite3.connect(project.cache_file)) as database, database:
        database.execute("UPDATE items SET expires_at = expires_at - 400 * 86400")
    await project.run('say("ping")', RESAY_TTL_S=ttl_s)
    assert project.provider.calls == calls


async def test_git_ignores_the_cache_and_commands_in_its_folder_use_it(project):
    await project.program("git", "init")
    await project.run('say("ping")')
    assert (await project.program("git", "status", "--porcelain")).out == ""
    assert project.cache_file.stat().st_mode & 0o077 == 0
    stats = await project.resay("stats", "--json")
    assert stats.err == "Using the cache file .resay/cache.db.\n"
    assert json.loads(stats.out)["models"][0]["requests"] == 1
    elsewhere = await project.resay(
        "log", RESAY_REDIS_URL=project.provider.url.replace("http", "redis")
    )
    assert "Redis at" in elsewhere.err


async def test_the_program_s_key_and_account_reach_the_provider_and_no_file(project):
    ran = await project.run(
        """
body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "ping"}]}
post(body, **{"openai-organization": "org-of-the-program"})
post(body | {"max_tokens": 9}, "/v1/messages", "ANTHROPIC_BASE_URL", **{"x-api-key": "k" * 900})
""",
        "--record",
        "run.json",
    )
    assert ran.code == 0, ran.err
    chat, messages = (each.headers for each in project.provider.requests)
    assert chat["authorization"] == "Bearer sk-of-the-program"
    assert chat["openai-organization"] == "org-of-the-program"
    assert messages["x-api-key"] == "k" * 900
    await project.resay("show", "--html", "run.html")
    written = b"".join(each.read_bytes() for each in project.folder.rglob("*") if each.is_file())
    assert b"of-the-program" not in written
    assert b"k" * 20 not in written


async def test_a_provider_that_a_model_s_name_selects_does_not_get_the_program_s_key(project):
    url = project.provider.openai_url
    (project.folder / "resay.toml").write_text(
        f'providers.local = {{base_url = "{url}", models = ["q*"]}}'
    )
    await project.run('say("a"), say("b", "qwen")', OPENAI_API_KEY="sk-of-resay")
    sent = [each.headers.get("authorization") for each in project.provider.requests]
    assert sent == ["Bearer sk-of-the-program", None]


async def test_a_program_s_refused_key_does_not_hold_up_the_next_run(project):
    project.provider.then(*[Http({"error": {"message": "Bad key"}}, 401)] * 5)
    refused = await project.run("print({say(str(n)) for n in range(5)})")
    assert refused.out == "{'Bad key'}\n"
    assert "The first error: provider_rejected" in refused.err
    assert project.provider.calls == 5
    assert (await project.run('print(say("ping"))')).out == "answer 0\n"


async def test_a_run_inside_a_run_finds_the_same_provider_and_no_proxy_is_asked(project):
    proxy = {"http_proxy": project.provider.url, "no_proxy": None, "NO_PROXY": None}
    assert (await project.run('print(say("ping"))', **proxy)).out == "answer 0\n"
    inner = (*project.command, "run", sys.executable, "-c", ASK + 'print(say("ping"))')
    assert (await project.resay("run", *inner)).out == "answer 0\n"


@pytest.mark.parametrize(
    ("command", "code", "err"),
    [
        (["sh", "-c", "exit 7"], 7, "resay: 0 requests"),
        (["sh", "-c", "kill -9 $$"], 137, "resay: 0 requests"),
        (["no-such-command"], 127, "Error: Cannot run no-such-command: there is no such command\n"),
        ([os.devnull], 126, f"Error: Cannot run {os.devnull}: Permission denied\n"),
        (["--ignore-text", "(", "true"], 2, "Error: --ignore-text has '(', which is no pattern"),
        (["--ignore-text", "a*", "true"], 2, "Error: --ignore-text has 'a*', which matches empty"),
        (["--ignore-field", "a..b", "true"], 2, "Error: --ignore-field has 'a..b'; write a path"),
        (["--host", "https://llm.test/v1", "true"], 2, "Error: --host is not a host; give a name"),
    ],
    ids=["exit", "killed", "missing", "not a program", "pattern", "empty", "path", "host"],
)
async def test_the_exit_code_is_the_command_s_or_says_why_it_did_not_run(
    project, command, code, err
):
    (project.folder / "loop").symlink_to("loop")  # a folder that not even root can search
    ran = await project.resay("run", *command, PATH=f"{project.folder}/loop:{os.defpath}")
    assert ran.code == code
    assert ran.err.startswith(err)
    assert ran.err.count("\n") == (1 if err.startswith("Error") else 2)


COUNT_SIGNALS = """
import signal, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: seen.append(number))
open("ready", "w").close()
while not seen:
    time.sleep(0.01)
say("still served")  # by now resay has had the signal too
sys.exit(40 + len(seen))
"""
IN_A_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGINT, None], ids=["TERM", "INT", "Ctrl-C"]
)
async def test_the_command_gets_a_signal_once_and_is_served_until_it_ends(project, number):
    keyboard, terminal = pty.openpty()
    command = (*project.command, "run", sys.executable, "-c", ASK + COUNT_SIGNALS)
    running = await asyncio.create_subprocess_exec(
        *(command if number else (sys.executable, "-c", IN_A_TERMINAL, *command)),
        env=project.env,
        cwd=project.folder,
        stdin=terminal,
        start_new_session=bool(number),
    )
    os.close(terminal)
    await eventually((project.folder / "ready").exists)
    running.send_signal(number) if number else os.write(keyboard, b"\x03")
    assert await running.wait() == 41
    os.close(keyboard)
    assert project.provider.calls == 1


async def test_a_full_disk_gets_one_line_and_the_command_goes_on(project):
    await project.run('say("before")')
    code = ASK + "print(len({say(os.urandom(9000).hex()) for _ in range(60)}))"
    limited = ("sh", "-c", 'ulimit -f 400; exec "$@"', "-", *project.command)
    ran = await project.program(*limited, "run", sys.executable, "-c", code)
    assert (ran.code, ran.out) == (0, "60\n")
    assert ran.err.count("Check that the disk is not full") == 1
    assert "Traceback" not in ran.err
    with closing(sqlite3.connect(project.cache_file)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert "1 hit," in (await project.run('say("before")')).err


STREAM = """
import openai
chunks = openai.OpenAI().chat.completions.create(
    model="gpt-4o-mini", messages=[{"role": "user", "content": "stream"}], stream=True
)
print("".join(each.choices[0].delta.content or "" for each in chunks))
"""


async def test_a_shared_gateway_takes_the_place_of_the_file(lab, worker, provider):
    provider.script, project = counting(), Project(lab.folder, provider)
    gateway = await lab.gateway(RESAY_GATEWAY_KEY="key-of-the-gateway")
    options = ("--gateway", f"{gateway.url}/v1", "-n", "a/b é")
    refused = await project.run(THRICE, *options)
    assert (refused.code, refused.out) == (2, "")
    assert "Set RESAY_GATEWAY_KEY" in refused.err
    first, second = [
        await project.run(THRICE + STREAM, *options, RESAY_GATEWAY_KEY="key-of-the-gateway")
        for _ in range(2)
    ]
    assert first.out == second.out == "['answer 0', 'answer 1', 'answer 2']\nanswer 3\n"
    assert first.err.startswith("resay: 4 requests, 0 hits, $0.000027 spent")
    assert second.err.startswith("resay: 4 requests, 4 hits, $0.00 spent, $0.000036 saved")
    explained = await lab.cli("explain", first.err.split()[-1], "--json")
    assert json.loads(explained.out)["namespace"] == "a/b é"
    assert not project.cache_file.exists()
