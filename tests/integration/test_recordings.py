"""`resay run --record` and `--replay`, and the pytest plugin."""

import json
import sys
from pathlib import Path

import pytest

from resay.cli.servers import free_port
from resay.testing import Http, default_script
from tests.support.project import ASK

NO_PROVIDER = {"OPENAI_BASE_URL": None, "ANTHROPIC_BASE_URL": None, "PROGRAM_KEY": ""}
AGENT = """
tools = [{"type": "function", "function": {"name": "get_tide", "parameters": {}}}]
turns = [{"role": "user", "content": "High tide?\\nIn Brest."}]
for _ in range(2):
    got = post({"model": "gpt-4o-mini", "messages": turns, "tools": tools})["choices"][0]["message"]
    turns.append(got)
    for call in got.get("tool_calls", ()):
        turns.append({"role": "tool", "tool_call_id": call["id"], "content": "14:10"})
print(got["content"])
"""


def replay(project, code, *options):
    """With no key, and with the provider at a place where none is."""
    nowhere = {"RESAY_OPENAI_BASE_URL": f"{project.provider.url}/elsewhere"}
    return project.run(code, "--replay", "run.json", *options, **NO_PROVIDER, **nowhere)


async def test_an_agent_s_recording_is_stable_and_replays_anywhere(project):
    project.provider.script, file, written = default_script, project.folder / "run.json", []
    for _ in range(2):
        recorded = await project.run(AGENT, "--record", file)
        written.append(file.read_text())
    assert written[0] == written[1]
    assert written[0].count('"In Brest."\n') == 1
    project.cache_file.unlink()
    replayed = await replay(project, AGENT)
    assert (replayed.code, replayed.out) == (0, recorded.out) == (0, "The tool says: 14:10\n")
    assert project.provider.calls == 2


async def test_repeats_rejections_and_uncached_requests_replay_in_their_order(project):
    project.provider.then(Http({"error": {"message": "Too long"}}, 400))
    code = (
        'print([say("a") for _ in range(3)], [say("b", web_search_options={}) for _ in range(2)])'
    )
    recorded = await project.run(code, "--record", "run.json")
    assert recorded.out == "['Too long', 'answer 0', 'answer 1'] ['answer 2', 'answer 3']\n"
    replayed = await replay(project, code)
    assert (replayed.code, replayed.out) == (0, recorded.out)


async def test_a_miss_fails_with_what_changed_and_the_suggested_rule_mends_it(project):
    code = 'for day in ({}): print(say(f"On 2026-05-{{day}}"))'
    await project.run(code.format("11, 12"), "--record", "run.json")
    missed = await replay(project, code.format("21, 22"))
    assert missed.code == 1  # though the program itself ended well
    for told in (missed.out, missed.err):
        assert "now: On 2026-05-21\n" in told
    mended = await replay(project, code.format("21, 22"), "--ignore-text", r"\d{4}-\d\d-\d\d")
    assert (mended.code, mended.out) == (0, "answer 0\nanswer 1\n")
    assert project.provider.calls == 2


async def test_a_recording_has_no_credential_of_a_tool_or_of_the_environment(project):
    code = """
print(say("ping", tools=[{"type": "mcp", "authorization": os.environ["TOKEN"]}]))
if os.environ["TOKEN"] == "first-secret":
    say(f"My key is {os.environ['OPENAI_API_KEY']}")
"""
    secrets = {"TOKEN": "first-secret", "OPENAI_API_KEY": "sk-a-long-and-real-secret"}
    await project.run(code, "--record", "run.json", **secrets)
    assert "secret" not in (project.folder / "run.json").read_text()
    project.env["TOKEN"] = "another"
    assert (await replay(project, code)).out == "answer 0\n"


@pytest.mark.parametrize(
    ("before", "code", "words"),
    [
        ('{"format": "resay-recording"}', 'say("a"); sys.exit(3)', "since the command failed"),
        ('{"format": "resay-recording"}', "", "since there is nothing to record"),
        ('{"name": "my-package"}', 'say("a")', "exists and is not a recording"),
    ],
    ids=["failure", "nothing", "another file"],
)
async def test_a_file_is_replaced_only_by_a_good_recording(project, before, code, words):
    (file := project.folder / "run.json").write_text(before)
    assert words in (await project.run(code, "--record", file)).err
    assert file.read_text() == before


GROQ = {"base": "https://api.groq.com/openai/v1"}
IMAGE = """
boundary = os.urandom(8).hex()
upload = f"--{boundary} picture --{boundary}--".encode()
kind = {"content-type": f"multipart/form-data; boundary={boundary}"}
for _ in range(2):
    print(fetch("https://api.openai.com/v1/images/edits", upload, **kind))
print(fetch("http://ollama.test:11434/api/generate", b'{"model": "qwen3", "prompt": "a"}'))
fetch("https://api.openai.com/v1/traces/ingest", os.urandom(9))
"""


async def test_other_routes_are_replayed_byte_for_byte_and_recorded_once(project, internet):
    recorded = await project.run(IMAGE, "--record", "run.json")
    assert recorded.out == "b'\\xff\\x001'\nb'\\xff\\x002'\nb'\\xff\\x003'\n", recorded.err
    written, internet.seen[:] = (project.folder / "run.json").read_text(), []
    replayed = await replay(project, IMAGE)
    assert (replayed.code, replayed.out, internet.seen) == (0, recorded.out, [])
    assert (await project.run(IMAGE, "--record", "run.json")).out == recorded.out
    assert internet.urls == ["api.openai.com/v1/traces/ingest"]
    assert (project.folder / "run.json").read_text() == written


UNSEEN = {
    "an image": ("post({}, '/images/generations')", "It is POST https://api.openai.com/v1/images/"),
    "another provider": (f"say('a', at={GROQ})", "goes to https://api.groq.com/openai/v1, and was"),
    "a local server": ("say('b', at={'base': 'http://gpu.test/v1'})", "now: b"),
    "Ollama": (
        "post({'model': 'q'}, '/api/chat', 'http://gpu.test')",
        "POST http://gpu.test/api/chat",
    ),
    "Bedrock": (
        "fetch('https://bedrock-agent-runtime.eu-west-1.amazonaws.com/')",
        "does not speak its API",
    ),
    "an unknown host": (
        "import httpx2;"
        "httpx2.post('https://llm.test/v1/embeddings', json={'model': 'm', 'input': 'a'})",
        "The recording lacks 1 request",
    ),
    "resay's own client": (
        "import resay; os.environ.update(RESAY_CACHE_FILE='own.db', OPENAI_API_KEY='k');"
        "turns = [{'role': 'user', 'content': 'b'}];"
        "resay.connect_sync().request({'model': 'gpt-4o', 'messages': turns})",
        "now: gpt-4o",
    ),
    "one repeat more": ("say('a')", "has been asked 2 times. The recording has 1 answer for it"),
}


@pytest.mark.parametrize("kind", UNSEEN)
async def test_a_replay_fails_on_any_call_that_it_lacks_and_lets_none_out(project, internet, kind):
    await project.run("say('a')", "--record", "run.json")
    call, words = UNSEEN[kind]
    hidden = f"say('a')\ntry: {call}\nexcept Exception: pass"
    ran = await project.run(hidden, "--replay", "run.json")
    assert ran.code == 1
    assert words in ran.err
    assert len(internet.seen) == len(internet.tunnels) == 1


async def test_a_replay_names_its_unused_steps_and_fails_if_it_uses_none(project):
    await project.run("say('High tide?'), say('Low tide?')", "--record", "run.json")
    some, none = await replay(project, "say('High tide?')"), await replay(project, "")
    assert (some.code, none.code) == (0, 1)
    assert some.err.endswith("did not use 1 step:\n  step 2: gpt-4o-mini, 'Low tide?'\n")
    assert "No model call was answered from the recording" in none.err


async def test_a_streamed_repeat_keeps_its_place(project):
    code = """
body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "a"}]}
url = os.environ.get("OPENAI_BASE_URL", MAKERS["OPENAI_BASE_URL"]) + "/chat/completions"
for more in ({}, {"stream": True}, {}):
    print(fetch(url, json.dumps(body | more).encode()).split(b"answer ")[1][:1])
"""
    recorded = await project.run(code, "--record", "run.json")
    assert (await replay(project, code)).out == recorded.out == "b'0'\nb'1'\nb'2'\n"


async def test_a_recording_holds_what_the_program_asked_and_got(project, internet):
    toml = """
[providers.openai]
max_tries = 1
fallbacks = [{provider = "spare", model = "qwen3", for_models = ["gpt-4o"]}]
[providers.spare]
base_url = "https://spare.test/v1"
"""
    (settings := project.folder / "resay.toml").write_text(toml)
    project.provider.then(*[Http({"error": {"message": "Busy"}}, 503)] * 2)
    asks = ["say('a')", "say('a', 'gpt-4o')", "say('a')", f"say('a', at={GROQ})"]
    asks.append("say('a', at={'x-resay-provider': 'spare'})")
    code = f"print([{', '.join(asks)}])"
    recorded = await project.run(code, "--record", "run.json", "--fallbacks")
    assert recorded.out == "['Busy', 'answer 0', 'answer 1', 'answer 2', 'answer 3']\n"
    settings.unlink()
    replayed = await replay(project, code)
    assert (replayed.code, replayed.out) == (0, recorded.out)


async def test_a_server_of_one_s_own_may_have_another_port_in_a_replay(project):
    code = "print(say('a', at={'base': os.environ['SERVER']}))"
    await project.run(
        code, "--record", "run.json", SERVER=project.provider.openai_url, OPENAI_BASE_URL=None
    )
    moved = await project.run(
        code, "--replay", "run.json", SERVER=f"http://127.0.0.1:{free_port()}/v1"
    )
    assert (moved.code, moved.out) == (0, "answer 0\n")


async def test_a_fresh_clone_pays_only_for_new_steps_and_drops_unused_ones(project):
    await project.run("for text in 'abc': say(text)", "--record", "run.json")
    before = set((project.folder / "run.json").read_text().splitlines())
    project.cache_file.unlink()
    ran = await project.run("print([say(text) for text in 'abca'])", "--record", "run.json")
    assert ran.out == str([f"answer {n}" for n in range(4)]) + "\n"
    assert before <= set((project.folder / "run.json").read_text().splitlines())
    ran = await project.run("print([say(text) for text in 'aaa'])", "--record", "run.json")
    assert ran.out == "['answer 0', 'answer 3', 'answer 4']\n"
    assert "Dropped 2 steps that this run did not use:\n  step 3: gpt-4o-mini, 'b'\n" in ran.err
    assert len(json.loads((project.folder / "run.json").read_text())["steps"]) == 3
    anew = await project.run("print(say('a'))", "--record", "run.json", "--cache", "refresh")
    assert anew.out == "answer 5\n"


async def test_an_eval_that_fails_is_recorded_if_that_is_asked_for(project):
    await project.run("say('a')", "--record", "run.json")
    code = "print(say('b')); sys.exit(3)"
    assert (await project.run(code, "--record", "run.json", "--keep-on-failure")).code == 3
    replayed = await replay(project, code)
    assert (replayed.code, replayed.out) == (3, "answer 1\n")


TESTS = (
    ASK
    + """
import pytest

@pytest.mark.resay
@pytest.mark.parametrize("port", ["Brest", "a/b", "a:b", "Oban"])
def test_tide(port):
    answers = [say(os.environ["QUESTION"] + port) for _ in range(2)]
    assert answers[0] != answers[1]

@pytest.mark.resay("own.json", ignore_text="[0-9]+")
class TestInClass:
    def test_process(self):
        assert say(f"I am {os.getpid()}").startswith("answer")

@pytest.mark.resay
@pytest.mark.skip
def test_skipped():
    pass

def test_unmarked():
    assert "RESAY_RUN" not in os.environ
"""
)


def run_pytest(project, *options, **env):
    unused = (
        f"-pno:{name}" for name in ("asyncio", "anyio", "hypothesispytest", "langsmith_plugin")
    )
    command = (sys.executable, "-m", "pytest", "-q", "-W", "error", *unused)
    return project.program(*command, *options, **{"QUESTION": "Tide at "} | env)


async def test_marked_tests_are_recorded_and_replayed_under_xdist(project):
    (project.folder / "test_tides.py").write_text(TESTS)
    unrecorded = await run_pytest(project)
    assert "5 failed, 1 passed" in unrecorded.out
    assert "run it with --resay-record" in unrecorded.out
    assert project.provider.calls == 0
    assert not project.cache_file.exists()

    recorded = await run_pytest(project, "--resay-record", "-n", "2")
    assert "6 passed, 1 skipped" in recorded.out, recorded.out
    assert len(list(project.folder.glob("recordings/test_tides/*.json"))) == 4
    assert json.loads((project.folder / "own.json").read_text())["ignore_text"] == ["[0-9]+"]
    replayed = await run_pytest(project, "-n", "2", **NO_PROVIDER)
    assert "6 passed, 1 skipped" in replayed.out, replayed.out

    changed = await run_pytest(project, "-k", "Oban", QUESTION="Wind at ")
    assert "was: Tide at Oban\n    now: Wind at Oban" in changed.out
    assert changed.code == 1
    assert project.provider.calls == 9


async def test_each_case_of_a_marked_test_has_its_own_answer_with_a_client_made_on_import(project):
    test = """
import openai, pytest
client, answers = openai.OpenAI(api_key="-"), set()

@pytest.mark.resay
@pytest.mark.parametrize("case", range(4))
def test_case(case):
    answers.add(client.responses.create(model="gpt-4o-mini", input="ping").output_text)
    assert len(answers) == case + 1

def teardown_module():
    client.close()
"""
    (project.folder / "test_cases.py").write_text(test)
    assert "4 passed" in (await run_pytest(project, "--resay-record")).out
    assert "4 passed" in (await run_pytest(project)).out
    assert project.provider.calls == 4


async def test_the_manual_s_example_is_recorded_and_replayed(project):
    page = (Path(__file__).parents[2] / "docs/how-to/replay-in-ci.md").read_text()
    (project.folder / "test_ping.py").write_text(page.split("```python")[1].split("```")[0])
    assert "1 passed" in (await run_pytest(project, "--resay-record", OPENAI_API_KEY="-")).out
    assert "1 passed" in (await run_pytest(project, **NO_PROVIDER)).out
    assert project.provider.calls == 1


async def test_a_marked_test_whose_requests_go_past_resay_fails(project):
    test = "import pytest\n@pytest.mark.resay\ndef test_nothing(): pass"
    (project.folder / "test_past.py").write_text(test)
    assert "no request came through resay" in (await run_pytest(project)).out


async def test_the_plugin_loads_nothing_until_it_is_used(project):
    names = "n for n in sys.modules if n.startswith(('resay', 'aiohttp', 'msgspec'))"
    test = f"import sys\ndef test(): print(sorted({names}))"
    (project.folder / "test_other.py").write_text(test)
    loaded = "['resay', 'resay.core', 'resay.core.lazy', 'resay.testing', 'resay.testing.plugin']"
    assert loaded in (await run_pytest(project, "-s")).out
