# Each goal first gets what the machine lacks. docs/development.md has the details.
BUILD ?= build
PYTEST_ARGS ?=

.PHONY: all demo test lint clean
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

lint:
	@scripts/get-dependencies lint
	$(call build,$(BUILD),,all)
	@scripts/lint $(BUILD)

test:
	@scripts/get-dependencies test
	$(call build,$(BUILD),,all test-programs)
	@scripts/lint $(BUILD)
	$(call build,$(BUILD)-asan,address$(comma)undefined,all test-programs)
	$(call build,$(BUILD)-tsan,thread,all test-programs)
	@CULVERT_BUILD=$(BUILD):$(BUILD)-asan:$(BUILD)-tsan .deps/venv/bin/pytest -q -n auto $(PYTEST_ARGS)

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan

comma := ,
