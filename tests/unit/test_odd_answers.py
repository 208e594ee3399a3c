"""An answer has been paid for, so nothing in it may raise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resay.backends.providers.costs import usage_of
from resay.backends.providers.failures import classify_inside, retry_after_s
from resay.backends.store.entries import Entry, pack, unpack
from resay.core import jsontext
from resay.core.settings import Price, Provider
from resay.protocol.apis import APIS
from resay.protocol.messages import Usage
from tests.support.bodies import COMPLETIONS, CONVERSATIONAL, GEMINI, ask

scalars = st.sampled_from([None, True, "", "a", "flex", -1, 0, 7, 1000, 0.5, 2**60, 10**30, [], {}])
DETAILS = """cached_tokens audio_tokens reasoning_tokens cache_write_tokens total_cost
web_search_requests ephemeral_1h_input_tokens upstream_inference_cost"""
COUNTS = """prompt_tokens completion_tokens input_tokens output_tokens total_tokens cost is_byok
cache_read_input_tokens cache_creation_input_tokens cost_in_usd_ticks service_tier model
promptTokenCount candidatesTokenCount thoughtsTokenCount cachedContentTokenCount"""
NESTED = """prompt_tokens_details completion_tokens_details input_tokens_details cache_creation
output_tokens_details server_tool_use cost_details promptTokensDetails"""


def some_of(names, values):
    return st.dictionaries(st.sampled_from(names.split()), values, max_size=6)


counts = st.builds(
    dict.__or__, some_of(COUNTS, scalars), some_of(NESTED, scalars | some_of(DETAILS, scalars))
)
usages = st.builds(
    dict.__or__, counts, some_of("iterations", scalars | st.lists(counts, max_size=2))
)
providers = st.sampled_from(
    [
        *map(Provider, ("https://api.x.ai/v1", "https://api.mistral.ai/v1", "http://local")),
        Provider("http://local", prices={"*": Price(1, 2, 0.5)}),
    ]
)


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=150)
@given(usage=usages, provider=providers, model=st.sampled_from(["gpt-5", "claude-sonnet-4-5", "?"]))
def test_any_usage_gives_figures_that_can_be_stored(api, usage, provider, model):
    figures = usage_of(provider, APIS[api], model, {APIS[api].usage_field: usage})
    entry = Entry("a", api, model, b"{}", 1, 2, figures)
    assert isinstance(figures, Usage)
    assert unpack(pack(entry)) == entry


MEMBERS = """choices delta message content content_block type index text thinking tool_calls
function name arguments id usage error code details response output item incomplete finish_reason
to input logprobs candidates parts functionCall args finishReason promptFeedback"""
WORDS = """text thinking tool_use compaction fallback content_block_start content_block_delta stop
content_block_stop message_start message_stop response.completed function_call reasoning"""
leaves = scalars | st.sampled_from(WORDS.split())
trees = st.recursive(
    leaves, lambda inner: some_of(MEMBERS, inner) | st.lists(inner, max_size=2), max_leaves=12
)


@pytest.mark.parametrize("name", [*CONVERSATIONAL, GEMINI, COMPLETIONS])
@settings(max_examples=60)
@given(events=st.lists(some_of(MEMBERS, trees), max_size=5))
def test_any_events_are_assembled_judged_and_replayed(name, events):
    api, body = APIS[name], ask(api=name, response_format={"type": "json_object"})
    assembler = api.assembler(body)
    for event in jsontext.decode(jsontext.encode(events)):
        if (error := api.error_in(event)) is not None:
            assert classify_inside(error)[0].in_results
            assert retry_after_s({}, error, 0) is None
        elif not api.is_preamble(event):
            assembler.feed(event)
    assembler.flush()
    for answer in filter(None, [assembler.answer(saw_done=True), *events]):
        assert api.uncacheable_reason(body, answer) != ""
        assert jsontext.encode(api.replay(body, answer))
