"""Embeddings by input: the keys of the inputs, their vectors, and their shares of the usage."""

import base64
import json
import struct

from hypothesis import given
from hypothesis import strategies as st

from resay.protocol.apis import splitting
from resay.protocol.apis.splitting import added_up, shared_out
from tests.support.bodies import EMBEDDINGS, ask
from tests.support.keys import key_of, plan_of

texts = st.text('a é"\\\0\n🌊', max_size=5)
tokens = st.lists(st.integers(0, 9), min_size=1, max_size=3)
singles = st.floats(width=32, allow_nan=False, allow_infinity=False)
doubles = st.floats(-1e30, 1e30)


@given(inputs=st.lists(texts, min_size=1) | st.lists(tokens, min_size=1), model=texts)
def test_an_input_has_the_key_of_the_list_that_holds_only_it(inputs, model):
    plan = plan_of(ask(inputs, EMBEDDINGS, model=model), EMBEDDINGS)
    alone = [key_of(ask([each], EMBEDDINGS, model=model), EMBEDDINGS) for each in inputs]
    assert list(plan.input_keys) == alone


@given(st.lists(singles | doubles | st.integers(-200, 200) | st.none(), max_size=5))
def test_any_embedding_comes_back_with_the_same_numbers(embedding):
    packed = splitting.pack(embedding, asked_base64=False)
    assert json.loads(splitting._as_json(packed, as_base64=False)) == embedding


@given(st.lists(singles, min_size=1, max_size=5))
def test_floats_and_base64_are_one_vector_of_four_bytes_a_dimension(numbers):
    text = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
    packed = splitting.pack(text, asked_base64=True)
    assert packed == splitting.pack(numbers, asked_base64=False)
    assert len(packed) == 1 + 4 * len(numbers)
    assert json.loads(splitting._as_json(packed, as_base64=True)) == text


@given(total=st.integers(0, 10**9), weights=st.lists(st.integers(1, 999), min_size=1))
def test_the_shares_of_a_usage_add_up_to_it(total, weights):
    usage = {"tokens": total, "details": {"cached": total // 3}, "tier": "flex"}
    assert added_up(shared_out(usage, weights), usage) == usage
