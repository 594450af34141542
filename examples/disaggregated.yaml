# P/D disaggregation: a separate pool prefills long prompts, so that they do not raise inter-token latency.
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: split
spec:
  model:
    name: Qwen/Qwen3-8B
  autoscaling:
    maxReplicas: 4
    targetKVCacheUtilization: 80
  prefill:
    minPromptTokens: 1024
    maxReplicas: 2
    targetQueuedTokens: 16384
