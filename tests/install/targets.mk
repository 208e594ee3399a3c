.PHONY: install-check

install-check: .venv/.dev  ## `resay demo` from a wheel and from a git URL, outside the checkout
	$(PYTEST) tests/install $(ARGS)
