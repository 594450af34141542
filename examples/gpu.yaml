# A gated model from the Hub, on one GPU per replica. First store your Hub token:
#   kubectl create secret generic hub --from-literal=token=hf_...
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
    tokenSecretRef: {name: hub}
  engine:
    maxModelLen: 8192
  autoscaling:
    minReplicas: 1
    maxReplicas: 4
    targetKVCacheUtilization: 80
    targetQueueDepth: 4
  resources:
    requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
