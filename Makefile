# Each target sets up the virtual environment it needs. To choose versions: make test VENV=.venv-old PINS="torch==2.11.0"
# REQUIREMENTS names a file of such pins, as those in .ci/ are. A change to it reinstalls.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
REQUIREMENTS ?=
LONG := long or (sweep and interpreted)
RUN := $(VENV)/bin/python
WITH_FRAMEWORKS := PYTHONPATH=$(abspath $(VENV)/frameworks) $(RUN)

.PHONY: demo test test-fast test-gpu test-long accuracy frameworks compile lint docs sanitize

demo: $(VENV)/installed-base
	$(RUN) -m quantlib demo $(ARGS)

# Reusing freed memory spares the float64 references a minute of page faults.
test test-fast test-long: export MALLOC_MMAP_MAX_ = 0
test test-fast test-long: export MALLOC_TRIM_THRESHOLD_ = 4000000000
test: $(VENV)/installed-test
	$(RUN) -m pytest -q -n logical --maxprocesses 16 --dist worksteal --ignore tests/test_offline_compile.py \
		-m "not slow and not ($(LONG))" $(ARGS)

# The layers on the reference, with no interpreter, Inductor or other process.
test-fast: $(VENV)/installed-test
	$(RUN) -m pytest -q -n logical --maxprocesses 16 --dist worksteal -m "not (gpu or interpreted or long or slow or sweep)" \
		-k "not (compil or export or graph or first_block or any_n_in_fp8)" tests/modules tests/quantize tests/recipes \
		tests/ops tests/test_formats.py --ignore tests/modules/parallel --ignore tests/modules/integrations $(ARGS)

# The GPU tests of the launch paths. Run them after any change to one.
test-gpu: $(VENV)/installed-test
	$(RUN) -m pytest -q -n logical --maxprocesses 16 --dist worksteal -m "gpu and not long" -k "not portable" \
		tests/test_launch_plan.py tests/matmul/test_cublaslt_api.py tests/modules/core tests/modules/conversion \
		tests/modules/test_gated_mlp.py $(ARGS)

# The rest: every format, option and cell of the support matrix in Triton's interpreter, and the longest single tests.
test-long: $(VENV)/installed-test
	$(RUN) -m pytest -q -n logical --maxprocesses 16 --dist worksteal -m "$(LONG)" $(ARGS)

# Downloads two small published models, and checks their loss and gradients in FP8. Also converts the triangle updates
# of three folding models.
accuracy: $(VENV)/installed-test $(VENV)/folding
	$(RUN) -m pytest -q -rs -m slow

# Lightning, Accelerate, DeepSpeed, torchtitan, diffusers and the export for servers. torchtitan needs Python 3.11.
frameworks: $(VENV)/installed-test $(VENV)/frameworks
	$(WITH_FRAMEWORKS) -m pytest -q -n 2 --dist loadfile tests/frameworks $(ARGS)
	$(if $(ARGS),,$(WITH_FRAMEWORKS) -m pytest -q tests/modules/parallel/test_sharded_head.py -k zero)

# Compiles every kernel for each GPU, with none present. For less: make compile ARGS="sm_90 -k gemm"
compile: $(VENV)/installed-test
	$(RUN) -m tests.support.offline $(ARGS)
	$(if $(ARGS),,$(RUN) -m pytest -q tests/test_offline_compile.py)

lint: $(VENV)/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed-base
	$(RUN) -m docs.generate

# Without the caching allocator, whose large blocks would hide an access past the end of a tensor.
sanitize: $(VENV)/installed-test
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(RUN) -m pytest -q -m "ragged and gpu"
	$(RUN) -m tests.support.racecheck

$(RUN):
	$(PYTHON) -m venv $(VENV)

# A folder of their own, which only their test imports from. If pip fails, that test skips and the next run tries again.
$(VENV)/folding: .ci/folding.txt | $(RUN)
	rm -rf $@ $@.partial
	-$(RUN) -m pip install --no-deps --no-compile --only-binary :all: --target $@.partial -r $< && mv $@.partial $@

# The same for the frameworks, but their tests never skip. DeepSpeed has no wheel, and its build imports torch.
$(VENV)/frameworks: .ci/frameworks.txt | $(VENV)/installed-test
	rm -rf $@ $@.partial
	$(RUN) -m pip install --no-deps --no-compile --no-build-isolation --only-binary :all: --no-binary deepspeed \
		--target $@.partial -r $<
	mv $@.partial $@

.PRECIOUS: $(VENV)/installed-%
$(VENV)/installed-%: pyproject.toml $(REQUIREMENTS) | $(RUN)
	$(RUN) -m pip install $(PINS) $(addprefix -r ,$(REQUIREMENTS)) -e ".$(if $(filter base,$*),,[$*])"
	touch $@
