"""The synchronous client. Its calls block this test's running loop, as they would a notebook's."""

import inspect
import os
import threading
from unittest import mock

import pytest

import resay
from resay import SyncRun
from resay.cli.servers import free_port
from tests.support.bodies import ask, outcomes, with_tool


@pytest.fixture(params=["servers", "embedded"])
async def client(request, lab):
    """The provider and the worker are in other processes, since this one's loop is blocked."""
    lab.env["RESAY_OPENAI_BASE_URL"] = await lab.spawn_provider()
    if request.param == "embedded":
        lab.embed()
    else:
        await lab.spawn()
    with mock.patch.dict(os.environ, lab.env), resay.connect_sync(timeout=60) as client:
        yield client


async def test_each_method_works_inside_a_running_loop(client):
    assert client.request(ask()).text == "You said: ping"

    stream = client.stream(ask())
    pieces = [event["choices"][0]["delta"].get("content") for event in stream]
    assert "".join(filter(None, pieces)) == stream.result.text
    assert stream.result.cache.outcome == "hit"

    bodies = (ask(f"{n} {threading.current_thread().name}") for n in range(20))
    said = [result.text for result in client.map(bodies, concurrency=2)]
    assert said == [f"You said: {n} MainThread" for n in range(20)]

    assert client.result(client.submit(ask("later"))).text == "You said: later"

    run = client.run("r", cache={"sample": 0})
    results = [run.request(with_tool()) for _ in range(2)]
    assert outcomes(results) == ["miss", "hit"]
    assert [call.name for call in results[1].tool_calls.values()] == ["get_tide"]
    assert results[0].tool_calls.keys().isdisjoint(results[1].tool_calls)
    assert run.cancel()
    with pytest.raises(resay.RequestFailed, match="cancelled") as failed:
        run.request(ask("new"))
    assert failed.value.result.text == ""

    client.close()
    with pytest.raises(resay.ClientClosed):
        client.request(ask())


@pytest.mark.parametrize(
    ("sync", "other"), [(resay.SyncClient, resay.Client), (SyncRun, resay.Run)]
)
def test_it_has_the_methods_and_parameters_of_the_asynchronous_one(sync, other):
    for name, method in inspect.getmembers(other, inspect.isfunction):
        if not name.startswith("_"):
            assert (
                inspect.signature(getattr(sync, name)).parameters
                == inspect.signature(method).parameters
            )


def test_a_broker_that_is_not_there_is_reported_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(resay.BrokerDown):
        resay.connect_sync(f"amqp://127.0.0.1:{free_port()}", connect_timeout=0.1)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
