# A model on a dedicated node pool, with a shared cache so that later replicas download and compile nothing.
# It needs a StorageClass that offers ReadWriteMany, and the Secret of scale-to-zero.yaml.
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: assistant
spec:
  model:
    name: Qwen/Qwen3-8B
  apiKeySecretRef: {name: api-key}
  cache: {storageClassName: shared}
  engine:
    maxModelLen: 16384
    speculative: {method: ngram}
    extraArgs: [--scheduling-policy=priority]
  autoscaling:
    minReplicas: 2
    maxReplicas: 8
    targetTimeToFirstToken: 2s
  labels: {team: support}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
  tolerations:
    - {key: dedicated, value: inference, effect: NoSchedule}
