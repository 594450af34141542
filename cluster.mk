VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
TAG ?= $(VERSION)
BUILDER ?= $(if $(shell command -v docker),docker,buildah)
IMAGES ?= control server-cpu server-cuda
PUSH ?= true

image.control = $(REGISTRY)/pagetide-control:$(TAG)
image.server-cpu = $(REGISTRY)/pagetide-server:$(TAG)-cpu
image.server-cuda = $(REGISTRY)/pagetide-server:$(TAG)-cuda

.PHONY: crds dashboards images check-host cluster demo test-cluster bench-operator

crds: $(INSTALLED)
	$(BIN)/python -m pagetide_operator.codegen.crd >crds/llmservices.yaml
	$(BIN)/python -m pagetide_operator.codegen.secret_policy >crds/secret-policy.yaml
	$(BIN)/python -m pagetide_operator.codegen.schema_policy >crds/schema-policy.yaml
	cp crds/*.yaml charts/pagetide/files/

dashboards: $(INSTALLED)
	$(BIN)/python -m dashboards

images: $(addprefix image-,$(IMAGES))

image-%:
	$(if $(REGISTRY),,$(error REGISTRY is required: make images REGISTRY=registry.example.com/team))
	$(BUILDER) build $(BUILD_ARGS) --target $* --tag $(image.$*) .
	$(if $(filter true,$(PUSH)),$(BUILDER) push $(image.$*))

check-host:
	@tests/cluster/check-host

cluster: check-host $(INSTALLED)
	@tests/cluster/run $(BIN)/python -m tests.cluster.shell

demo: check-host $(INSTALLED)
	@tests/cluster/run $(BIN)/python -m tests.cluster.demo

# With ARGS or IP_FAMILIES there is one run. Otherwise the networking tests run again, on an IPv6-only cluster.
test-cluster: check-host $(INSTALLED)
	tests/cluster/run $(BIN)/pytest tests/cluster $(ARGS)
	$(if $(ARGS)$(IP_FAMILIES),,IP_FAMILIES=IPv6 tests/cluster/run $(BIN)/pytest tests/cluster -m networking)

bench-operator: check-host $(INSTALLED)
	tests/cluster/run $(BIN)/python -m benchmarks.operator $(ARGS)
