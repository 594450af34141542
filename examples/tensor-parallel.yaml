# Tensor parallelism: each replica shards the model across four 80 GB GPUs. First store your Hub token:
#   kubectl create secret generic hub --from-literal=token=hf_...
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: llama-70b
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    tokenSecretRef: {name: hub}
  gpus: 4
  autoscaling:
    maxReplicas: 2
  resources:
    requests: {cpu: 8}
