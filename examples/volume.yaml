# Weights from the directory smollm2/ of the PersistentVolumeClaim "models". Nothing is downloaded.
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: offline
spec:
  model:
    name: smollm2
    volume: {claimName: models, path: smollm2}
  gpus: 0
  engine:
    kvCacheMemoryBytes: 536870912
  autoscaling:
    maxReplicas: 3
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 3Gi}
