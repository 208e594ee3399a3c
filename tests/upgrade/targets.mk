.PHONY: upgrade-check

upgrade-check: .venv/.dev  ## The last release beside this one. It needs the git history
	$(PYTEST) tests/upgrade $(ARGS)
