"""The address of a stored value, in any backend."""

from typing import NamedTuple


class Address(NamedTuple):
    """Where a value that belongs to a namespace is kept.

    kind       key             detail
    answer     the cache key   the fingerprint of an end user, if the answer is bound to one
    unfit      the cache key   the fingerprint of the end user that the request names
    receipt    the cache key   the request's id
    vector     an input's key
    listed     the key of a list that is cached by input
    repeats    the cache key   a run's id
    journal    a run's id
    result     a request's id
    cancel     `id` or `run`, and that id
    lease      the cache key   who may share the call, if not all twins may
    tool       a tool's name   the fingerprint of its version and arguments
    ran        the same, for when it last ran
    lifetime   a tool's name
    session    a thread's id
    outcome    a tool call's id
    pin        the fingerprint of a conversation, or of what an account holds
    deferred   a line of a provider's batch, or with no namespace a batch's id
    warm       the fingerprint of a prompt's prefix
    recent     (the namespace's digests)
    """

    kind: str
    namespace: str
    key: str = ""
    detail: str = ""
