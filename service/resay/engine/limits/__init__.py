"""What all workers know of a provider's limits and health, and who may call it next.

Everything here is a pure step over `state.State` or a team's `ledger.Ledger`, except for
`shared.py`, which stores those.
"""
