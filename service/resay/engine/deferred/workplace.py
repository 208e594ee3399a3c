"""What one process needs to work on one provider's batches."""

import secrets
from dataclasses import dataclass, field

from msgspec.structs import replace

from resay.backends.providers.batches import BatchApi, BatchError
from resay.backends.providers.http import Reply
from resay.backends.store import packing
from resay.backends.store.base import Address
from resay.backends.store.entries import Entry
from resay.backends.store.jobs import cancel_of_request, cancel_of_run
from resay.core.settings import Provider, Settings, shown_url
from resay.engine.affinity import Placement
from resay.engine.call import CallServices, ProviderCaller, entry_of
from resay.engine.collected import Cancels, Member, Prepaid
from resay.engine.deferred.book import Batch, SharedBook
from resay.engine.limits.holds import BatchBudgets
from resay.engine.pending import PendingRequest
from resay.engine.plan import Plan
from resay.engine.prompt_cache import Warming
from resay.protocol.apis import APIS

# Once this share of its requests is cancelled, so is a batch, and the rest go into a new one.
_CANCELLED_PART = 0.1


@dataclass
class Workplace:
    """What the deferrer and the drivers of one provider share within a process."""

    name: str
    settings: Settings
    caller: ProviderCaller
    services: CallServices
    warming: Warming
    book: SharedBook
    budgets: BatchBudgets
    owner: str = field(default_factory=lambda: secrets.token_hex(6))

    @property
    def provider(self) -> Provider:
        return self.settings.providers[self.name]

    @property
    def lease_s(self) -> float:
        return 3 * self.settings.lease_s

    def can_drive(self, batch: Batch) -> bool:
        """Whether this process has the batch's endpoint and address.

        Under other settings, its answers would not be found by their keys.
        """
        has_key = batch.group.endpoint in ("", *self.caller.keyring.secrets)
        return has_key and batch.group.base_url == shown_url(self.provider.base_url)

    async def endpoint_for(self, plan: Plan) -> str | None:
        """The first endpoint that may take a line, so that lines are not spread over batches."""
        allowed = (await self.caller.placer.place(plan)).preference
        return next((name for name in self.caller.keyring.secrets if name in allowed), None)

    def api_of(self, batch: Batch) -> BatchApi:
        group, keyring = batch.group, self.caller.keyring
        access = keyring.secrets[group.endpoint], keyring.sign_ins.get(group.endpoint)
        client = self.caller.client(group.endpoint)
        return client.batch_api(*access, APIS[group.api], group.model, dict(group.headers))

    async def entry_for(self, request: PendingRequest, prepaid: Prepaid) -> Entry:
        """The entry for a line's answer, as if this request had just made the call."""
        plan, batch, extra = request.plan, prepaid.batch, prepaid.warming_usd
        now, monotonic = self.services.clock
        request.begun = monotonic() - (now() - batch.begun_at)
        usage_of = (await self.services.prices.load()).usage_of
        usage = usage_of(self.provider, plan.api, plan.model, prepaid.body, "batch")
        if extra and usage.cost_usd is not None:
            saved = usage.saved_by_prompt_cache_usd - extra
            usage = replace(usage, cost_usd=usage.cost_usd + extra, saved_by_prompt_cache_usd=saved)
        reply = Reply(prepaid.body, prepaid.request_id, {})
        entry = entry_of(request, None, batch.submitted_at, reply, usage, self.services)
        if prepaid.member:  # which may be a twin
            entry.echo = prepaid.member.echo
        await self.caller.placer.remember(plan, Placement([]), batch.endpoint, entry)
        return entry

    async def members_of(self, batch: Batch) -> dict[str, Member]:
        """The request behind each line of a batch, in the order in which they were sent."""
        [packed] = await self.services.store.values.get_many([members_at(batch)])
        return packing.unpack(packed, dict[str, Member]) or {}

    async def cancel_if_unwanted(self, batch: Batch, cancels: Cancels) -> bool:
        """Cancel a batch if enough of its requests were. Raises CacheDown or BatchError."""
        members = (await self.members_of(batch)).values()
        count = sum(is_cancelled(each, batch, cancels) for each in members)
        if unwanted := bool(count and count >= _CANCELLED_PART * len(members)):
            await self.cancel(batch)
        return unwanted

    async def cancel(self, batch: Batch) -> None:
        try:
            await self.api_of(batch).cancel(batch.provider_id or "")
        except BatchError as error:
            if error.status not in (400, 404, 409):  # it has ended, or is being cancelled
                raise


def members_at(batch: Batch) -> Address:
    return Address("deferred", "", batch.id)


def is_cancelled(member: Member, batch: Batch, cancels: Cancels) -> bool:
    """Whether a line's request, run or job has been cancelled.

    A resumable job withdraws its own run when it stops. That must leave its batches running, so
    such a job counts by its id.
    """
    if not cancels:
        return False
    job = batch.group.job
    runs = filter(None, (member.run, job and (job.id or job.run)))
    named = (cancel_of_run(member.namespace, str(each)) for each in runs)
    return not cancels.keys().isdisjoint((cancel_of_request(member.namespace, member.id), *named))
