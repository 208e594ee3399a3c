.PHONY: chaos chaos-short

chaos: .venv/.dev  ## 20,000 requests under faults, on one broker and on a cluster; a 100,000 backlog
	CHAOS_REQUESTS=20000 CHAOS_BACKLOG=100000 $(PYTEST) tests/chaos -s $(ARGS)

chaos-short: .venv/.dev  ## The same, small enough for CI
	CHAOS_REQUESTS=2000 CHAOS_BACKLOG=10000 $(PYTEST) tests/chaos -s $(ARGS)
