# A small model from the Hub, on any cluster: it needs no GPU.
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  gpus: 0
  engine:
    kvCacheMemoryBytes: 536870912
  autoscaling:
    maxReplicas: 3
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 3Gi}
