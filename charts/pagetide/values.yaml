# docs/operations.md describes these.

image:
  # Required: the REGISTRY that `make images` pushed to.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""

# For the operator's pod. An LLMService has its own, or uses those of its namespace's default ServiceAccount.
imagePullSecrets: []
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}

# The operator's log: text or json.
logFormat: text

# The spec.cache of services that have none, such as {storageClassName: nfs}.
defaultCache: {}

# Watch only the release's namespace, with a Role in place of the ClusterRole.
singleNamespace: false

crd:
  # With false, install the CRD yourself: kubectl apply --server-side -f crds/
  install: true

admissionPolicies:
  # Set false if you may not create cluster-scoped objects. The CRD still comes with its own policies.
  install: true

networkPolicy:
  # Servers then accept only their own service's pods, the operator and `peers`.
  enabled: false
  # NetworkPolicyPeers that may also reach servers and the operator. List Prometheus here.
  peers: []

podMonitor:
  enabled: false
  # What your Prometheus selects PodMonitors by, such as {release: kube-prometheus-stack}.
  labels: {}
  # Default: Prometheus's own.
  interval: ""

prometheusRule:
  enabled: false
  labels: {}
  # Names of alerts to omit.
  disabled: []
  # Where you publish docs/operations.md. Each alert's runbook_url then links to its entry.
  runbookUrl: ""

dashboards:
  enabled: false
  # Default: the release's.
  namespace: ""
  # Default: {grafana_dashboard: "1"}, which Grafana's sidecar looks for.
  labels: {}
  annotations: {}
