# Scales to zero when idle. Only requests with the API key scale it up. First store a key:
#   kubectl create secret generic api-key --from-literal=token="$(openssl rand -hex 24)"
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: on-demand
spec:
  model:
    name: Qwen/Qwen3-8B
  apiKeySecretRef: {name: api-key}
  autoscaling:
    minReplicas: 0
    maxReplicas: 2
    scaleDownDelaySeconds: 900
  resources:
    requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 20Gi}
