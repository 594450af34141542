# Every value of this release's chart, set as a user might have stored it.
image: {registry: registry.example.com/team, tag: v1}
imagePullSecrets: [{name: pull}]
resources:
  limits: {memory: 1Gi}
nodeSelector: {pool: system}
tolerations: [{operator: Exists}]
affinity:
  nodeAffinity: {}
priorityClassName: operators
podLabels: {team: a}
podAnnotations: {note: b}
logFormat: json
defaultCache: {storageClassName: nfs}
singleNamespace: true
crd: {install: false}
admissionPolicies: {install: false}
networkPolicy:
  enabled: true
  peers: [{ipBlock: {cidr: 192.0.2.0/24}}]
podMonitor: {enabled: true, labels: {release: monitors}, interval: 17s}
prometheusRule: {enabled: true, labels: {release: rules}, disabled: [PagetidePreempting], runbookUrl: 'https://example.com/ops'}
dashboards: {enabled: true, namespace: grafana, labels: {release: boards}, annotations: {folder: LLMs}}
