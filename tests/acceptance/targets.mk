.PHONY: acceptance

acceptance: .venv-acceptance/.done  ## Real agent frameworks, through the gateway and the transport
	.venv-acceptance/bin/python -m pytest $(or $(ARGS),tests/acceptance)

.venv-acceptance/.done: pyproject.toml tests/acceptance/requirements.txt
	$(PYTHON) -m venv .venv-acceptance
	.venv-acceptance/bin/python -m pip install -q -e '.[local,aws,google,azure,sdk,test]' -r tests/acceptance/requirements.txt
	@touch $@
