"""Ten times the input takes about ten times the work.

Work is lines run and bytes allocated, so that copying a growing string counts, and time does not.
"""

import gc
import json
import random
import sys
import tracemalloc
from contextlib import suppress

import pytest

from resay.core import files
from resay.core.errors import InputError
from resay.engine.explain.differences import compare, views_of
from resay.engine.plan import make_keyed_plan, make_plan
from resay.protocol.apis import APIS, sse
from resay.protocol.checksums import checksums_of
from tests.support.bodies import CHAT, MESSAGES, RESPONSES, ask, function_call, tool
from tests.support.keys import DEFAULTS

N = 60


def work_of(job):
    lines = allocated = before = 0

    def trace(_frame, _event, _argument):
        nonlocal lines, allocated, before
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        lines, allocated, before = lines + 1, allocated + max(peak - before, 0), now
        return trace

    gc.collect()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return lines, allocated


def growth(prepare):
    """`prepare` takes a size and a source of chance, and gives the job."""
    prepare(N, random.Random(0))()  # so that nothing is imported or compiled while counting
    small, large = (work_of(prepare(size, random.Random(size))) for size in (N, 10 * N))
    return max(more / less for less, more in zip(small, large, strict=True))


def test_the_measure_sees_both_kinds_of_quadratic_work():
    def copying(size, _):
        held = {"text": ""}
        return lambda: [held.update(text=held["text"] + "x" * 100) for _ in range(size)]

    def scanning(size, _):
        return lambda: [any(a > b for a in range(b)) for b in range(size // 5)]

    assert growth(copying) > 30
    assert growth(scanning) > 30


def word(rng, length=200):
    return rng.randbytes(length // 2).hex()


def history(api, ids, batch):
    """Calls with these ids and their results, `batch` to a turn."""
    items = []
    for start in range(0, len(ids), batch):
        turn = ids[start : start + batch]
        if api == CHAT:
            items.append({"role": "assistant", "tool_calls": [function_call(id=id) for id in turn]})
            items += [{"role": "tool", "tool_call_id": id, "content": "x"} for id in turn[::-1]]
        elif api == RESPONSES:
            items += [{"type": "function_call", "call_id": id, "name": "f"} for id in turn]
            items += [{"type": "function_call_output", "call_id": id} for id in turn[::-1]]
        else:
            uses = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in turn]
            results = [{"type": "tool_result", "tool_use_id": id} for id in turn[::-1]]
            items += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    return ask(api=api) | {APIS[api].history_field: items}


def message(body, api=CHAT):
    return json.dumps({"id": "1", "api": api, "body": body}).encode()


IDS = {
    "random": lambda n, rng: [f"call_{word(rng, 24)}" for _ in range(n)],
    "all the same": lambda n, _: ["call_0"] * n,
    "ours, all for one": lambda n, rng: [f"rc-{word(rng, 26)[:13]}same" for _ in range(n)],
    "stand-ins, then ours with none": lambda n, rng: (
        [f"rs{n + at:07d}" for at in range(n)] + [f"rn-{word(rng, 26)[:13]}" for _ in range(n)]
    ),
}


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("batch", [1, 10**6], ids=["a call a turn", "all in one turn"])
@pytest.mark.parametrize("ids", IDS)
def test_planning_a_history(api, batch, ids):
    def prepare(size, rng):
        raw = message(history(api, IDS[ids](size // 2, rng), batch), api)
        return lambda: make_plan(raw, DEFAULTS).upstream_body()

    assert growth(prepare) < 14


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES])
def test_planning_a_history_that_quotes_its_ids(api):
    def prepare(size, rng):
        ids = [f"rc-{word(rng, 36)}" for _ in range(size // 2)]
        raw = message(history(api, ids, 1) | {"instructions": " ".join(ids)}, api)
        assert len(make_plan(raw, DEFAULTS).aliases) == len(ids)
        return lambda: make_plan(raw, DEFAULTS).upstream_body()

    assert growth(prepare) < 14


BODIES = {
    "tools": lambda n, rng: ask(tools=[tool(word(rng, 8)) for _ in range(n // 3)]),
    "members": lambda n, rng: ask() | {word(rng, 8): 1 for _ in range(n)},
    "parts": lambda n, rng: ask([{"type": "text", "text": word(rng)} for _ in range(n // 3)]),
}


@pytest.mark.parametrize("kind", BODIES)
def test_explaining_and_comparing_requests(kind):
    def prepare(size, rng):
        a, b = (message(BODIES[kind](size, rng)) for _ in "ab")
        return lambda: (
            checksums_of(make_keyed_plan(a, DEFAULTS)[1], "messages"),
            compare(views_of(a, DEFAULTS), views_of(b, DEFAULTS)),
        )

    assert growth(prepare) < 14


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def piece(index=0, id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def block(index=0, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


def item(phase, index):
    call = {"type": "function_call", "call_id": str(index), "name": "f", "arguments": "{}"}
    return {"type": f"response.output_item.{phase}", "item": call}


def each(make):
    return lambda n, rng: [make(at, word(rng)) for at in range(n)]


STREAMS = {
    "chat text": (CHAT, each(lambda _, text: chunk(content=text))),
    "chat details": (CHAT, each(lambda _, text: chunk(details=[{"index": 0, "text": text}]))),
    "arguments": (CHAT, each(lambda _, text: piece(arguments=text))),
    "a name in each delta": (
        CHAT,
        each(lambda at, text: piece(name="tide", arguments=text if at else '{"a": "')),
    ),
    "a name in pieces": (CHAT, each(lambda _, text: piece(name=text))),
    "calls by index": (CHAT, each(lambda at, _: piece(at, name="f", arguments="{}"))),
    "calls by id": (CHAT, each(lambda _, text: piece(None, text, name="f", arguments="{}"))),
    "choices": (CHAT, each(lambda at, _: {"choices": [{"index": at, "finish_reason": "stop"}]})),
    "thinking": (MESSAGES, each(lambda _, text: block(thinking=text))),
    "citations": (MESSAGES, each(lambda _, text: block(citation={"cited_text": text}))),
    "input": (MESSAGES, each(lambda _, text: block(partial_json=text))),
    "blocks": (MESSAGES, each(lambda at, text: block(at, text=text))),
    "open items": (
        RESPONSES,
        lambda n, _: (
            [item(phase, at) for phase in ("added", "done") for at in range(n)[::-1]][:n]
            + [item("done", at) for at in range(n)]
        ),
    ),
}
ENDINGS = {
    CHAT: {"choices": [{"index": 0, "finish_reason": "stop"}]},
    MESSAGES: {"type": "message_stop"},
    RESPONSES: {"type": "response.completed", "response": {}},
}


@pytest.mark.parametrize("kind", STREAMS)
def test_assembling_and_replaying_a_stream(kind):
    name, make = STREAMS[kind]

    def prepare(size, rng):
        api, events = APIS[name], [*make(size, rng), dict(ENDINGS[name])]

        def job():
            assembler = api.assembler({})
            for event in events:
                assembler.feed(event)
            answer = assembler.answer(saw_done=True)
            return api.uncacheable_reason({}, answer), api.replay({}, answer)

        return job

    assert growth(prepare) < 14


def test_one_long_event_in_small_blocks():
    def prepare(size, rng):
        blocks, parser = [b"data: ", *(word(rng).encode() for _ in range(size))], sse.Parser()
        return lambda: [parser.feed(block) for block in [*blocks, b"\n\n"]]

    assert growth(prepare) < 14


FILES = {
    "an array with one long string": lambda n, rng: json.dumps([{"a": word(rng) * n}]),
    "an array with one long record": lambda n, rng: json.dumps([{"a": [word(rng)] * n}]),
    "an array of records": lambda n, rng: json.dumps([{"a": word(rng)}] * n),
    "a long document": lambda n, rng: json.dumps({"a": [word(rng)] * n}, indent=2),
    "lines": lambda n, rng: f'{{"a": "{word(rng)}"}}\n' * n,
    "a string that never ends": lambda n, rng: '[{"a": "' + f'\\"{word(rng)}' * n,
}


@pytest.mark.parametrize("kind", FILES)
def test_reading_a_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 256)

    def prepare(size, rng):
        (path := tmp_path / str(size)).write_text(FILES[kind](size, rng))

        def job():
            with suppress(InputError):
                list(files.read_records(path))

        return job

    assert growth(prepare) < 14
