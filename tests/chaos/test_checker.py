"""The checker can fail."""

from tests.chaos.checker import Paid, Seen, Sent, judge

SENT = [Sent("a", "tide", "use"), Sent("b", "tide", "use"), Sent("c", "wind", "off")]
A = Seen("a", None, "tide", "1", ("id-1", "id-2"))
B = Seen("b", None, "tide", "1", ("id-3", "id-4"))
C = Seen("c", None, "wind", "2", ("id-5",))
PAID = [Paid("tide", "1", "a worker"), Paid("wind", "2", "a worker")]


def test_a_clean_run_with_a_duplicate_result_passes():
    verdict = judge(SENT, [A, B, C, A], PAID)
    assert (verdict.passed, verdict.duplicates, verdict.paid_twice) == (True, 1, 0)


def test_a_lost_request_is_found():
    assert judge(SENT, [A, C], PAID).without_result == ["b"]


def test_a_wrong_answer_is_found_even_in_a_duplicate():
    assert judge(SENT, [A, B, C, A._replace(answered_prompt="wind")], PAID).wrong_answers == ["a"]


def test_an_id_on_two_calls_is_found():
    across_requests = B._replace(call_ids=A.call_ids[:1])
    within_a_result = B._replace(call_ids=("id-3", "id-3"))
    across_answers = B._replace(answer="9")
    assert judge(SENT, [A, across_requests, C], PAID).shared_ids == ["id-1"]
    assert judge(SENT, [A, within_a_result, C], PAID).shared_ids == ["id-3"]
    assert judge(SENT, [A, B, C, across_answers], PAID).shared_ids == ["id-3", "id-4"]


def test_a_call_paid_twice_is_excused_only_if_a_killed_worker_had_it_in_flight():
    again = [Paid("tide", "3", "killed"), Paid("wind", "4", "a worker")]
    verdict = judge(SENT, [A, B, C], PAID + again, {"killed"})
    assert (verdict.paid_twice, verdict.unexcused) == (2, ["wind"])
    published = judge(SENT, [A._replace(answer="3"), B, C], PAID + again, {"killed"})
    assert published.unexcused == ["tide", "wind"]
