"""Judges a chaos run from what was sent, what came back, and what the provider answered."""

from collections import Counter, defaultdict
from typing import NamedTuple


class Sent(NamedTuple):
    id: str
    prompt: str
    mode: str


class Seen(NamedTuple):
    """One result, as a consumer saw it. Every copy counts, not only the first."""

    id: str
    error: str | None
    answered_prompt: str | None  # the provider repeats the prompt in its answer
    answer: str | None  # and numbers each answer
    call_ids: tuple[str, ...]


class Paid(NamedTuple):
    """One whole answer of the provider."""

    prompt: str
    answer: str
    worker: str
    tier: str = "standard"
    at: float = 0  # seconds into the run


class Verdict(NamedTuple):
    without_result: list[str]
    wrong_answers: list[str]
    shared_ids: list[str]
    paid_twice: int
    unexcused: list[str]  # the prompts of those, but for calls that a killed worker had in flight
    errors: Counter
    duplicates: int

    @property
    def passed(self):
        return not (self.without_result or self.wrong_answers or self.shared_ids)


def judge(sent: list[Sent], seen: list[Seen], paid: list[Paid], killed=()) -> Verdict:
    prompts = {request.id: request.prompt for request in sent}
    first, calls = {}, defaultdict(set)
    for result in seen:
        first.setdefault(result.id, result)
        for index, call_id in enumerate(result.call_ids):
            calls[call_id].add((result.id, result.answer, index))
    cached = {request.prompt for request in sent if request.mode != "off"}
    owed = Counter(cached) + Counter(request.prompt for request in sent if request.mode == "off")
    given = {result.answer for result in seen}
    lost = Counter(c.prompt for c in paid if c.worker in killed and c.answer not in given)
    twice = Counter(call.prompt for call in paid) - owed
    return Verdict(
        without_result=[request.id for request in sent if request.id not in first],
        wrong_answers=[
            r.id for r in seen if not r.error and r.answered_prompt != prompts.get(r.id)
        ],
        shared_ids=[call_id for call_id, owners in calls.items() if len(owners) > 1],
        paid_twice=twice.total(),
        unexcused=list((twice - lost).elements()),
        errors=Counter(result.error for result in first.values() if result.error),
        duplicates=len(seen) - len(first),
    )
