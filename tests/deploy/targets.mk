.PHONY: deploy-check

deploy-check: .venv/.dev  ## The Dockerfile, compose file, chart, alerts and dashboard, with no Docker
	$(PYTEST) $(or $(ARGS),tests/deploy)
