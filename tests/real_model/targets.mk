.PHONY: real-model

real-model: .venv-real-model/.done  ## A small real model on llama.cpp, downloaded once
	.venv-real-model/bin/python -m pytest $(or $(ARGS),tests/real_model)

.venv-real-model/.done: pyproject.toml constraints.txt tests/real_model/requirements.txt
	$(PYTHON) -m venv .venv-real-model
	.venv-real-model/bin/python -m pip install -q -c constraints.txt -e '.[local,test]' -r tests/real_model/requirements.txt
	@touch $@
