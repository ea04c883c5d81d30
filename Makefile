# Each goal first gets what the machine lacks. docs/development.md has the details.
BUILD ?= build
PREFIX ?= /usr/local
COMPONENTS ?= client server mem
DIST ?= dist
PYTEST_ARGS ?=
FUZZ_SECONDS ?= 60
FUZZERS ?= config handshake image link packets request

.PHONY: all demo install uninstall deb release check test test-deployment lint fuzzers fuzz clean
.NOTPARALLEL:

# $(call build,FOLDER,SANITIZERS,TARGETS)
define build
	@cmake -S . -B $(1) -G Ninja -DCULVERT_SANITIZE=$(2) >/dev/null
	@cmake --build $(1) --target $(3)
endef

all:
	@scripts/get-dependencies build
	$(call build,$(BUILD),,all)

demo:
	@scripts/get-dependencies demo
	$(call build,$(BUILD),,all examples)
	@examples/demo $(BUILD)

install uninstall: all
	@packaging/install $@ $(BUILD) "$(PREFIX)" $(COMPONENTS)

deb:
	@scripts/get-dependencies deb
	$(call build,$(BUILD),,all)
	@packaging/debian/build $(BUILD) "$(DIST)"

release:
	@scripts/get-dependencies release
	@packaging/release $(BUILD)-release "$(DIST)"

lint:
	@scripts/get-dependencies lint
	$(call build,$(BUILD),,all)
	@scripts/lint $(BUILD)

# Without optimisation they build several times as fast, and no check is optimised away.
fuzzers:
	@scripts/get-dependencies fuzz
	@cmake -S . -B $(BUILD)-fuzz -G Ninja -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Fuzz \
		-DCMAKE_C_FLAGS_FUZZ=-g1 -DCULVERT_SANITIZE=address,undefined,fuzzer-no-link >/dev/null
	@cmake --build $(BUILD)-fuzz --target fuzzers

fuzz: fuzzers
	@tests/fuzz/run-all $(BUILD)-fuzz $(FUZZ_SECONDS) $(FUZZERS)

check:
	@scripts/get-dependencies test
	$(call build,$(BUILD),,all test-programs)
	@CULVERT_BUILD=$(BUILD) .deps/venv/bin/pytest -q -n $$(($$(nproc) + 2)) --quick $(PYTEST_ARGS)

# Many tests mostly wait, so more run at once than there are cores.
test: fuzzers
	@scripts/get-dependencies test
	$(call build,$(BUILD),,all test-programs)
	@scripts/lint $(BUILD)
	$(call build,$(BUILD)-asan,address$(comma)undefined,all test-programs)
	$(call build,$(BUILD)-tsan,thread,all test-programs)
	@[ ! -f .deps/release/packages ] || { \
		cmake -S . -B $(BUILD)-release -G Ninja --toolchain cmake/Release.cmake --no-warn-unused-cli >/dev/null && \
		cmake --build $(BUILD)-release --target cuda-client nvml-client culvert-devnode cupti-shim mem; }
	@CULVERT_BUILD=$(BUILD):$(BUILD)-asan:$(BUILD)-tsan .deps/venv/bin/pytest -q -n $$(($$(nproc) + 2)) $(PYTEST_ARGS)

test-deployment:
	@scripts/get-dependencies test
	$(call build,$(BUILD),,all test-programs)
	@CULVERT_BUILD=$(BUILD) .deps/venv/bin/pytest -rs tests/deployment $(PYTEST_ARGS)

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz $(BUILD)-release

comma := ,
