image:
  # Required: the REGISTRY that `make images` pushed to.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""

# For the operator's pod. Servers and routers use those of their namespace's default ServiceAccount.
imagePullSecrets: []

# The operator's own.
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 512Mi}

crd:
  # false leaves the CRD to you: kubectl apply -f crds/
  install: true
