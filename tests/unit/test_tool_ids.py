import re

from hypothesis import given
from hypothesis import strategies as st

from resay.protocol.tool_ids import Origin, path_id, provider_id, tagged_id
from tests.support.bodies import MESSAGES, RESPONSES, ask, function_call
from tests.support.keys import key_of, plan_of

texts = st.text(st.characters(codec="utf-8"), max_size=20)
tricky = st.text('ab/%",', min_size=1, max_size=3)
places = st.tuples(
    st.builds(Origin, tricky, tricky, tricky), st.integers(0, 11), st.integers(0, 11)
)
provider_ids = texts | st.from_regex(r"(call_|toolu_|rc-|rn-)?[\w-]{0,30}", fullmatch=True)
ORIGIN = Origin("default", "request", "answer")


def ours(given_id, index=0):
    return tagged_id(ORIGIN, 0, index, given_id)


@given(places, provider_ids)
def test_the_providers_id_reads_back_from_a_safe_id(place, given_id):
    made = tagged_id(*place, given_id)
    assert provider_id(made) == given_id
    assert re.fullmatch(r"[A-Za-z0-9_-]+", made)


@given(st.sets(places, min_size=2, max_size=40), provider_ids)
def test_different_calls_have_different_ids(different, given_id):
    assert len({tagged_id(*place, given_id) for place in different}) == len(different)


@given(st.from_regex(r"[A-Za-z0-9_-]{1,40}", fullmatch=True))
def test_ids_fit_the_providers_limits(safe):
    assert len(ours(safe)) <= 64
    assert len(ours("call_" + safe[:24].ljust(24, "x"))) == 40


@given(
    st.sets(st.tuples(tricky, tricky, st.integers(1, 11), tricky, st.integers(0, 11)), min_size=2)
)
def test_different_paths_have_different_ids(paths):
    made = {path_id(*path) for path in paths}
    assert len(made) == len(paths)
    assert {provider_id(each) for each in made} == {""}


def test_issued_ids_keep_their_form():
    issued = {
        "call_abc": "rc-44R1zDLW84hYpabc",
        "toolu_abc": "rt-44R1zDLW84hYpabc",
        "abc": "rp-44R1zDLW84hYpabc",
        "functions.f:0": "rx-44R1zDLW84hYpZnVuY3Rpb25zLmY6MA",
        "": "rn-44R1zDLW84hYp",
    }
    assert {given_id: ours(given_id) for given_id in issued} == issued
    assert [provider_id(made) for made in issued.values()] == list(issued)


def test_ids_of_others_are_not_taken_for_ours():
    others = ["call_abc", "", "rc-short", "re-authentication", "a/b/c/d/0", "rn-0123456789abcdef"]
    assert [provider_id(each) for each in others] == [None] * len(others)


def sent_ids(*batches):
    """What the provider is sent for a chat history, whose results come in reverse."""
    messages = []
    for ids in batches:
        messages.append({"role": "assistant", "tool_calls": [function_call(id=id) for id in ids]})
        messages += [{"role": "tool", "tool_call_id": id, "content": ""} for id in reversed(ids)]
    sent = plan_of({"messages": messages}).upstream_body()["messages"]
    calls = [call["id"] for message in sent for call in message.get("tool_calls", [])]
    assert calls == [message["tool_call_id"] for message in sent if message["role"] == "tool"]
    return calls


@given(
    st.lists(
        st.lists(st.sampled_from(["", "call_0", "x", "rs0000001"]), min_size=1, max_size=3),
        min_size=1,
    )
)
def test_restored_ids_are_distinct_and_do_not_change_as_a_history_grows(given_ids):
    numbers = iter(range(10**6))
    batches = [[ours(each, next(numbers)) for each in batch] for batch in given_ids]
    whole, earlier = sent_ids(*batches), sent_ids(*batches[:-1])
    assert len(set(whole)) == len(whole)
    assert whole[: len(earlier)] == earlier
    for sent, original in zip(whole, [each for batch in given_ids for each in batch], strict=True):
        assert (sent and sent == original) or re.fullmatch(r"[A-Za-z0-9]{9}", sent)


def test_ids_of_others_are_sent_as_they_came():
    assert sent_ids(["call_0", "b"], ["call_0"]) == ["call_0", "b", "call_0"]


def held(*ids):
    outputs = [{"type": "function_call_output", "call_id": id, "output": "x"} for id in ids]
    return plan_of(ask(api=RESPONSES, input=outputs, previous_response_id="resp_1"), RESPONSES)


def test_results_of_calls_held_at_the_provider_get_its_ids_back():
    plan = held(ours("call_b"), ours("call_a", 1))
    assert [item["call_id"] for item in plan.upstream_body()["input"]] == ["call_a", "call_b"]
    assert (plan.key, plan.bypass) == (held("call_a", "call_b").key, None)
    nameless = held(ours(""), ours("", 1))
    assert [item["call_id"] for item in nameless.upstream_body()["input"]] == ["", ""]
    assert nameless.bypass == "ambiguous_ids"


def test_anthropic_results_are_put_in_order_only_if_they_carry_our_ids():
    def key(ids, order):
        uses = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]
        results = [{"type": "tool_result", "tool_use_id": ids[n], "content": str(n)} for n in order]
        turns = [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
        return key_of({"messages": turns}, MESSAGES)

    theirs = ["toolu_a", "toolu_b"]
    assert key([ours("toolu_a"), ours("toolu_b", 1)], (1, 0)) == key(theirs, (0, 1))
    assert key(theirs, (1, 0)) != key(theirs, (0, 1))
