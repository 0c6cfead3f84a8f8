PREFIX ?= /usr/local
FUZZTIME ?= 30s
TEST_TIMEOUT ?= 38m

export CGO_ENABLED := 0
export FUZZTIME TEST_TIMEOUT

PROGRAMS := bin/forkd bin/forkd-vmm bin/forkd-guest
PACKAGES := qemu-system-x86 e2fsprogs mmdebstrap fakeroot fakechroot uidmap
TEST_PACKAGES := sudo python3-matplotlib xz-utils nodejs

# CMD and RUN reach their scripts as typed. Make would expand their dollar
# signs both in a recipe and in exporting them under their own names.
unexport CMD RUN
export LAB_COMMAND := $(value CMD)
export TEST_PATTERN := $(value RUN)

# The VM tests time their guests, and would slow each other down.
.NOTPARALLEL:
.PHONY: build install quickstart lab test test-host test-kvm test-firecracker test-faults test-clients test-console test-examples test-openapi test-race test-upgrade lint fuzz soak clean packages test-packages lab-programs
.PHONY: dist test-dist test-image test-cluster

build:
	@scripts/build-programs

# sudo often drops Go from PATH. What an earlier make built will do then.
install: $(if $(shell command -v go),build,$(PROGRAMS))
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 $(PROGRAMS) "$(DESTDIR)$(PREFIX)/bin"

$(PROGRAMS):
	@scripts/build-programs

dist: build
	@scripts/dist

quickstart: packages build
	@bin/forkd quickstart

lab: packages build lab-programs
	@.build/lab "$$LAB_COMMAND"

test: test-host test-kvm

test-host: test-packages build
	@scripts/test-host

test-kvm: test-packages build lab-programs
	@scripts/test-kvm

test-firecracker: test-packages build lab-programs
	@scripts/test-firecracker

test-faults: test-packages build
	@FORKD_TEST_BIN=$$PWD/bin go test -trimpath -count=1 -timeout $(TEST_TIMEOUT) ./test/fault

test-cluster: packages build
	@scripts/test-cluster

test-clients: packages build
	@scripts/test-clients

test-console: packages build
	@scripts/test-console

test-examples: packages build
	@scripts/test-examples

test-openapi: packages build
	@scripts/packages iproute2
	@scripts/test-openapi

test-race: test-packages build
	@scripts/test-race

test-dist: test-packages dist lab-programs
	@scripts/packages git
	@test/dist/run

test-image: packages lab-programs
	@scripts/packages buildah iproute2
	@test/dist/image

test-upgrade: packages build
	@scripts/test-upgrade "$(FROM)"

lint:
	@scripts/lint

soak: packages build
	@scripts/soak

fuzz:
	@scripts/fuzz

clean:
	rm -rf bin dist .build .mypy_cache .ruff_cache

packages:
	@scripts/packages $(PACKAGES)

test-packages:
	@scripts/packages $(PACKAGES) $(TEST_PACKAGES)

lab-programs:
	@scripts/build .build ./test/lab ./test/lab/labinit ./test/probe
