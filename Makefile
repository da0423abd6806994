PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
STAGE := .gpu-stage
apt = { sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); $$sudo apt-get update -qq && \
	$$sudo apt-get install -qq --yes --no-install-recommends $(1); }

.PHONY: demo test check bench dali ffcv wordnet gpu-stage gpu-check

demo: $(VENV)/.extra-demo
	$(BIN)/viewmill demo

test: $(VENV)/.extra-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy and the import rules need to see the checkout under the name it is installed as.
check: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	linked=$$(mktemp -d) && trap 'rm -r "$$linked"' EXIT && ln -s "$(CURDIR)" "$$linked/viewmill" && cd "$$linked" && \
	"$(abspath $(BIN))/mypy" --config-file viewmill/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix -p viewmill.,common engine evaluation methods models pipelines $(basename $(wildcard *.py))) && \
	"$(abspath $(BIN))/lint-imports" viewmill/pyproject.toml --no-cache

bench: $(VENV)/.extra-dev
	for name in pipeline own_loop shards gil training losses packing features duplicates text_graph_speed; do $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

dali: $(VENV)/.extra-dali $(VENV)/.extra-nvimagecodec

# FFCV is compiled against OpenCV and libjpeg-turbo, which this installs on Debian and Ubuntu.
ffcv: $(VENV)/.extra-ffcv
	pkg-config --exists opencv4 libturbojpeg || $(call apt,g++ pkg-config libopencv-dev libturbojpeg0-dev)
	$(INSTALL) --no-deps ffcv==1.0.2

wordnet:
	test -d /usr/share/wordnet || $(call apt,wordnet-base)

gpu-stage:
	$(PYTHON) benchmarks/gpu_stage.py $(STAGE)

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(STAGE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
