# Specs as releases stored them, each with the server container that it made. They must keep their meaning.
# Those that name no release are from 0.1.0.
spec:
  model: {name: org/model}
  gpus: 1
  engine: {}
  autoscaling: {minReplicas: 1, maxReplicas: 8, targetKVCacheUtilization: 80, targetQueueDepth: 4}
  router: {enabled: true, replicas: 2}
  resources: {}
  env: []
container:
  image: cuda-image
  args: [serve, org/model, --host=0.0.0.0, --port=8000, --device=cuda, --served-model-name=org/model, --shutdown-timeout=300]
  env: []
  resources:
    limits: {nvidia.com/gpu: 1}
  volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
---
spec:
  model:
    name: org/model
    revision: refs/pr/1
    tokenSecretRef: {name: hub, key: token}
  gpus: 1
  engine: {dtype: float32, maxModelLen: 512, maxNumSeqs: 3, maxNumBatchedTokens: 64, kvCacheMemoryBytes: 8589934592,
    gpuMemoryUtilization: 0.5, enablePrefixCaching: false, shutdownTimeout: 20}
  autoscaling: {minReplicas: 0, maxReplicas: 2, targetKVCacheUtilization: 80, targetQueueDepth: 4, scaleDownDelaySeconds: 0}
  router:
    enabled: true
    replicas: 3
    queueTimeout: 60
    resources:
      limits: {memory: 2Gi}
  apiKeySecretRef: {name: key, key: k}
  resources:
    limits: {memory: 1Gi, ephemeral-storage: 1Gi}
  env:
  - {name: HF_ENDPOINT, value: 'http://mirror/$(A)'}
  - {name: HF_TOKEN, value: loses}
  - {name: EMPTY, value: ''}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: all}
container:
  image: cuda-image
  args: [serve, org/model, --host=0.0.0.0, --port=8000, --device=cuda, --served-model-name=org/model, --revision=refs/pr/1,
    --dtype=float32, --max-model-len=512, --max-num-seqs=3, --max-num-batched-tokens=64, --kv-cache-memory-bytes=8589934592,
    --gpu-memory-utilization=0.5, --no-enable-prefix-caching, --shutdown-timeout=20]
  env:
  - {name: HF_ENDPOINT, value: 'http://mirror/$$(A)'}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: hub, key: token}
  - {name: EMPTY, value: ''}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: all}
  - name: PAGETIDE_API_KEY
    valueFrom:
      secretKeyRef: {name: key, key: k}
  resources:
    limits: {memory: 1Gi, ephemeral-storage: 1Gi, nvidia.com/gpu: 1}
  volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
---
spec:
  model:
    name: smollm2
    volume: {claimName: models, path: a/b}
  gpus: 0
  engine: {}
  autoscaling: {minReplicas: 1, maxReplicas: 8, targetKVCacheUtilization: 80, targetQueueDepth: 4}
  router: {enabled: false, replicas: 2}
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2}
  env: []
container:
  image: cpu-image
  args: [serve, /model/a/b, --host=0.0.0.0, --port=8000, --device=cpu, --served-model-name=smollm2, --shutdown-timeout=300]
  env: []
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2}
  volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  - {name: model, mountPath: /model, readOnly: true}
---
# From 0.2.0.
spec:
  model: {name: org/model, revision: v1, endpoint: 'https://mirror.example.com/hub'}
  gpus: 2
  gpuResource: example.com/gpu
  engine:
    quantization: int8
    speculative: {method: draft_model, model: org/small, revision: v2, numSpeculativeTokens: 3}
    extraArgs: [--target-itl-ms=20]
  cache: {storageClassName: shared, size: 50Gi, accessMode: ReadWriteMany}
  autoscaling: {enabled: false, targetTimeToFirstToken: 500ms}
  replicas: 3
  rollout: {replaceInPlace: false, rollbackAfterSeconds: 30}
  service: {type: NodePort, annotations: {a: b}}
  resources:
    requests: {memory: 4Gi, ephemeral-storage: 1Gi}
  env:
  - name: PROXY
    valueFrom:
      secretKeyRef: {name: proxy, key: url}
  image: registry.example.com/server:1
  imagePullSecrets: [{name: pull}]
  labels: {team: a}
  annotations: {note: b}
  nodeSelector: {pool: gpu}
  tolerations: [{key: pool, operator: Exists}]
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone, labelSelector: {matchLabels: {team: a}}}]
  runtimeClassName: nvidia
  priorityClassName: serving
container:
  image: registry.example.com/server:1
  args: [serve, org/model, --target-itl-ms=20, --host=0.0.0.0, --port=8000, --device=cuda, --served-model-name=org/model,
    --revision=v1, '--speculative-config={"method":"draft_model","model":"org/small","revision":"v2","num_speculative_tokens":3}',
    --shutdown-timeout=300, --quantization=int8, --tensor-parallel-size=2]
  env:
  - name: PROXY
    valueFrom:
      secretKeyRef: {name: proxy, key: url}
  - {name: HF_ENDPOINT, value: 'https://mirror.example.com/hub'}
  resources:
    requests: {memory: 4Gi, ephemeral-storage: 1Gi}
    limits: {example.com/gpu: 2}
  volumeMounts:
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /cache/huggingface/hub, subPath: hub}
---
# From 0.2.0.
spec:
  model:
    name: smollm2
    volume: {claimName: models}
  gpus: 0
  engine:
    speculative: {method: ngram, promptLookupMin: 3, promptLookupMax: 5}
  cache: {claimName: caches}
  prefill:
    minPromptTokens: 64
    minReplicas: 0
    maxReplicas: 2
    targetQueuedTokens: 512
    resources:
      limits: {cpu: 2}
    nodeSelector: {pool: fast}
  resources:
    limits: {memory: 4Gi, ephemeral-storage: 1Gi}
container:
  image: cpu-image
  args: [serve, /model/, --host=0.0.0.0, --port=8000, --device=cpu, --served-model-name=smollm2,
    '--speculative-config={"method":"ngram","prompt_lookup_min":3,"prompt_lookup_max":5}', --shutdown-timeout=300,
    --kv-host=$(PAGETIDE_POD_IP)]
  env: []
  resources:
    limits: {memory: 4Gi, ephemeral-storage: 1Gi}
  volumeMounts:
  - {name: cache, mountPath: /cache/huggingface/hub, subPath: hub}
  - {name: model, mountPath: /model, readOnly: true}
