"""`with resay.cached():`, in a process that stands for a notebook."""

import sys

from tests.support.project import ASK

CELLS = """
import asyncio, openai, resay

before = dict(os.environ)
early = openai.OpenAI(api_key="sk-mine")

def ask(client):
    return client.responses.create(model="gpt-4o-mini", input="ping").output_text

async def cell():
    with resay.cached():
        late = openai.OpenAI(api_key="sk-mine", base_url="https://api.groq.com/openai/v1")
        async with openai.AsyncOpenAI(api_key="sk-mine") as waiting:
            third = (await waiting.responses.create(model="gpt-4o", input="ping")).output_text
        print(third, ask(early), ask(early), ask(late), say("by urllib"))
    return late

for _ in range(2):
    late = asyncio.run(cell())
print(ask(early), ask(late), dict(os.environ) == before)
"""


async def test_a_cell_is_free_the_second_time_and_nothing_is_cached_outside_it(project, internet):
    ran = await project.program(sys.executable, "-c", ASK + CELLS)
    cell = "answer 0 answer 1 answer 2 answer 3 answer 4\n"
    assert ran.out == cell * 2 + "answer 5 answer 6 True\n", ran.err
    assert "resay: 5 requests, 0 hits" in ran.err
    assert "resay: 5 requests, 5 hits" in ran.err
    assert internet.urls[-2:] == ["api.openai.com/v1/responses", "api.groq.com/openai/v1/responses"]


async def test_a_block_records_and_replays_and_raises_for_what_it_lacks(project):
    code = """
import resay
with resay.cached(record="run.json"):
    print(say("a"))
try:
    with resay.cached(replay="run.json"):
        print(say("a"))
        say("b")
except resay.NotRecorded as error:
    print(str(error).splitlines()[-1].strip())
try:
    with resay.cached(hosts="https://llm.test"):
        pass
except resay.ConfigError as error:
    print(error)
"""
    ran = await project.program(sys.executable, "-W", "error", "-c", ASK + code)
    assert ran.out.startswith("answer 0\nanswer 0\nnow: b\nhosts has one that is not a host"), (
        ran.err
    )
    assert "Warning" not in ran.err
    assert project.provider.calls == 1
