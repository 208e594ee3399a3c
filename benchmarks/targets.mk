.PHONY: bench

bench: .venv/.dev .venv-litellm/.done  ## Measure resay beside its peers; about ten minutes
	$(BIN)/python -m benchmarks $(ARGS)

.venv-litellm/.done:
	$(PYTHON) -m venv .venv-litellm
	.venv-litellm/bin/python -m pip install -q 'litellm[proxy]==1.108.*'
	@touch $@
