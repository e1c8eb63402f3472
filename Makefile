PYTHON ?= python3
BIN := .venv/bin
DIGITS := models/digits.onnx --inputs models/digits_inputs.npz
# Compilers and drivers that are unpacked for the tests.
export GPUFSA_TOOLS ?= $(CURDIR)/build/tools
INTEL := $(GPUFSA_TOOLS)/intel-cpu

.PHONY: demo demo-aarch64 test test-long test-random test-drivers test-compilers test-ptx lint conformance operators

# The bundled model: will it run, what does it predict, is it right.
demo: .venv/installed
	$(BIN)/gpufsa support $(DIGITS)
	@echo
	$(BIN)/python models/accuracy.py
	@echo
	$(BIN)/gpufsa compare $(DIGITS) --no-fallback

# The same under qemu, with Debian's aarch64 Python and PoCL.
demo-aarch64: .venv/installed-dev
	$(BIN)/python -m tests.compilers.aarch64

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto --dist worksteal -m "not long"

test-long: .venv/installed-dev
	$(BIN)/pytest -q -m long

# Random graphs against onnxruntime, on the device that GPUFSA_DEVICE names or else the best.
FIRST ?= 0
COUNT ?= 3000
test-random: .venv/installed-dev
	$(BIN)/python -m tests.fuzz --first $(FIRST) --count $(COUNT)

# The kernels on four drivers: PoCL, Debian's oclgrind and mesa-opencl-icd, and conda-forge's intel-opencl-rt.
# Oclgrind misreads the 1- and 3-bit integers that LLVM's optimiser makes, so that is off.
test-drivers: .venv/installed-dev $(INTEL)/ready
	GPUFSA_DEVICE=portable $(BIN)/pytest -q -n auto tests/drivers
	oclgrind --data-races --max-errors 1000000 --local-mem-size 65536 --build-options -cl-opt-disable $(BIN)/pytest -q tests/drivers
	GPUFSA_DEVICE=rusticl RUSTICL_ENABLE=llvmpipe LP_CL=1 $(BIN)/pytest -q -n auto tests/drivers
	GPUFSA_DEVICE="intel(r) opencl" OCL_ICD_VENDORS=$(INTEL)/etc/OpenCL/vendors LD_PRELOAD=$(INTEL)/lib/libstdc++.so.6 \
		$(BIN)/pytest -q -n auto tests/drivers/test_profiles.py \
		tests/opencl/test_host_process.py::test_signal_handlers_and_the_environment_stay_as_they_were

# Registers, scratch and occupancy on GPUs that are not here. ARGS=--help lists the options.
test-compilers: .venv/installed-dev
	$(BIN)/python -m tests.compilers $(ARGS)

# The kernels for NVIDIA's GPUs through NVIDIA's compiler, from Debian's non-free area. It needs no GPU.
test-ptx: .venv/installed-dev
	$(BIN)/python -m tests.compilers.nvidia

# onnx's node tests with no fallback. ONLY=regex chooses some.
conformance: .venv/installed
	$(BIN)/python -m tests.conformance '$(value ONLY)'

operators: .venv/installed
	$(BIN)/python -m tests.operator_table

lint: .venv/installed-dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml gpufsa/opencl/replay.c gpufsa/backend/ort/abi/trampoline.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q --disable-pip-version-check -e ".[dev]"
	touch $@

$(INTEL)/ready:
	micromamba create -qy -p $(INTEL) --override-channels -c conda-forge intel-opencl-rt
	touch $@
