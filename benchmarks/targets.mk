.PHONY: bench

bench: .venv/.dev .venv-litellm/.done .venv-tensorzero/.done .venv-autobatcher/.done  ## Measure resay beside its peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv-litellm/.done:
	$(PYTHON) -m venv .venv-litellm
	.venv-litellm/bin/python -m pip install -q 'litellm[proxy]==1.108.*'
	@touch $@

.venv-tensorzero/.done:
	$(PYTHON) -m venv .venv-tensorzero
	.venv-tensorzero/bin/python -m pip install -q 'tensorzero==2026.6.0'
	@touch $@

.venv-autobatcher/.done:
	$(PYTHON) -m venv .venv-autobatcher
	.venv-autobatcher/bin/python -m pip install -q 'autobatcher==0.12.0'
	@touch $@
