"""Redis: answers, leases, claims and limits."""
