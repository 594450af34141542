.PHONY: bench bench-router bench-autoscaling

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks $(ARGS)

bench-router: $(INSTALLED)
	@$(BIN)/python -m benchmarks.router $(ARGS)

bench-autoscaling: $(INSTALLED)
	@$(BIN)/python -m benchmarks.autoscaling $(or $(ARGS),reality)
