# Generated from operator/pagetide_operator/api/v1alpha1/spec.py by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmservices.pagetide.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: pagetide.io
  scope: Namespaced
  names:
    kind: LLMService
    plural: llmservices
    singular: llmservice
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Desired
      type: integer
      jsonPath: .status.desiredReplicas
    - name: KV%
      type: integer
      jsonPath: .status.kvCacheUtilization
    - name: Queue
      type: integer
      jsonPath: .status.waitingRequests
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A model, served behind an OpenAI-compatible API by as many replicas as its load needs.
        properties:
          spec:
            properties:
              model:
                properties:
                  name:
                    description: The model's name on the Hugging Face Hub, and the served model name.
                    maxLength: 253
                    pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./]*$
                    type: string
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'The Hub branch, tag or commit. It is resolved once, to the commit in the status.
                      Default: main.'
                  tokenSecretRef:
                    properties:
                      name:
                        description: A Secret in the LLMService's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        default: token
                        description: The key in that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    type: object
                    description: The Hub token, for a gated or private model. You must have permission to read this
                      Secret.
                  endpoint:
                    maxLength: 1024
                    pattern: ^https?://[^\t\n\f\r /@]+(/[^\t\n\f\r ]*)?$
                    type: string
                    description: The URL of a mirror of the Hub. It receives the token.
                  volume:
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim in the LLMService's namespace. It is mounted read-only.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      path:
                        maxLength: 1024
                        type: string
                        description: 'The directory in the volume that contains config.json. Default: the volume''s
                          root.'
                        x-kubernetes-validations:
                        - message: must be a relative path without '..'
                          rule: '!self.startsWith(''/'') && !(''..'' in self.split(''/''))'
                    required:
                    - claimName
                    type: object
                    description: Load the model from this volume instead of the Hub.
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: revision, tokenSecretRef and endpoint apply to the Hub, not to a volume
                  rule: '!has(self.volume) || !(has(self.revision) || has(self.tokenSecretRef) || has(self.endpoint))'
                description: The model to serve.
              gpus:
                default: 1
                description: GPUs per replica, on one node. More than one enables tensor parallelism. 0 runs on
                  the CPU.
                maximum: 16
                minimum: 0
                type: integer
              gpuResource:
                default: nvidia.com/gpu
                description: The device plugin's GPU resource name. The replicas tolerate the taint with this key.
                maxLength: 253
                pattern: ^[a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-_.A-Za-z0-9]*$
                type: string
              engine:
                properties:
                  dtype:
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    description: 'The data type of the activations and the unquantized weights. Default: a 16-bit
                      type.'
                  maxModelLen:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The maximum number of prompt and output tokens. Default: the model''s, capped
                      at KV cache capacity.'
                  maxNumSeqs:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The maximum number of sequences in a batch. Default: 256 on a GPU, 32 on a CPU.'
                  maxNumBatchedTokens:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The token budget of a step, for chunked prefill. Default: 8192 on a GPU, 256 on
                      a CPU.'
                  kvCacheMemoryBytes:
                    minimum: 1
                    type: integer
                    description: 'The KV cache''s size. Default: derived from the available memory.'
                    format: int64
                  gpuMemoryUtilization:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: 'The fraction of GPU memory to use. Default: 0.92.'
                    minimum: 0
                  enablePrefixCaching:
                    type: boolean
                    description: 'Reuse the KV blocks of cached prompt prefixes. Default: true.'
                  shutdownTimeout:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'Seconds that a terminating replica has to drain its requests. Default: 300.'
                  quantization:
                    enum:
                    - int8
                    - fp8
                    type: string
                    description: Quantize the weights at load time. A quantized checkpoint needs no value.
                  kvCacheDtype:
                    enum:
                    - auto
                    - fp8
                    - bfloat16
                    - float16
                    type: string
                    description: 'fp8 doubles the KV cache''s capacity. Default: fp8 if the checkpoint declares
                      it, otherwise `dtype`.'
                  tensorParallelSize:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: 'With `gpus: 0`, the number of processes to shard the model across. Default: one
                      per GPU, or one.'
                  speculative:
                    properties:
                      method:
                        description: ngram drafts by prompt lookup. draft_model runs a small model with the same
                          tokenizer.
                        enum:
                        - ngram
                        - draft_model
                        type: string
                      model:
                        maxLength: 253
                        pattern: ^(/model/|[A-Za-z0-9_])[-A-Za-z0-9_./]*$
                        type: string
                        description: 'The draft model: a Hub name, or /model/DIRECTORY for a directory in `model.volume`.'
                      revision:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The draft model''s Hub branch, tag or commit, which is pinned as the model''s
                          is. Default: main.'
                      numSpeculativeTokens:
                        format: int32
                        minimum: 1
                        type: integer
                        description: 'The maximum number of draft tokens per step. Default: 24 for ngram, 4 for
                          a draft model.'
                      promptLookupMin:
                        maximum: 64
                        minimum: 1
                        type: integer
                        description: 'The minimum n-gram length to match. Default: 2.'
                      promptLookupMax:
                        maximum: 64
                        minimum: 1
                        type: integer
                        description: 'The maximum n-gram length to match. Default: 8.'
                    required:
                    - method
                    type: object
                    x-kubernetes-validations:
                    - message: method draft_model requires a model, and ngram accepts none
                      rule: (self.method == 'draft_model') == has(self.model)
                    - message: revision applies to a draft model from the Hub
                      rule: '!has(self.revision) || (has(self.model) && !self.model.startsWith(''/''))'
                    - message: promptLookupMin and promptLookupMax apply to ngram
                      rule: self.method == 'ngram' || !(has(self.promptLookupMin) || has(self.promptLookupMax))
                    - message: promptLookupMin must not exceed promptLookupMax
                      rule: '!has(self.promptLookupMin) || !has(self.promptLookupMax) || self.promptLookupMin <=
                        self.promptLookupMax'
                    description: 'Speculative decoding: propose several draft tokens per step, which the model verifies.
                      Default: off.'
                  extraArgs:
                    description: Additional flags of `pagetide serve`, each as --name or --name=value. A field overrides
                      its flag.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - message: must be --name or --name=value
                        rule: self.matches('^--[a-z][-a-z0-9]*(=|$)')
                      - message: the operator sets this flag, from the spec's fields
                        rule: '!self.matches(''^--(no-)?(api-key|behind-router|device|download-dir|help|host|kv-(host|peer|port|role)|model|port|revision|served-model-name|shutdown-timeout|speculative-config|tensor-parallel-size)(=|$)'')'
                    maxItems: 64
                    type: array
                type: object
                description: The engine's options. Most are the `pagetide serve` flag of the same name.
              cache:
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: 'An existing PersistentVolumeClaim, which services may share. Default: the operator
                      creates one.'
                  storageClassName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: 'The new claim''s class. Default: the cluster''s.'
                  size:
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                    x-kubernetes-int-or-string: true
                    description: 'The new claim''s size. Default: twice the download size estimated from the model''s
                      name.'
                  accessMode:
                    enum:
                    - ReadWriteMany
                    - ReadWriteOnce
                    type: string
                    description: 'The new claim''s access mode. ReadWriteOnce allows only one node. Default: ReadWriteMany.'
                type: object
                x-kubernetes-validations:
                - message: storageClassName, size and accessMode are for a new claim, and incompatible with claimName
                  rule: '!has(self.claimName) || !(has(self.storageClassName) || has(self.size) || has(self.accessMode))'
                description: 'A volume that caches downloads and compiled kernels. Default: the chart''s, if any.'
              autoscaling:
                properties:
                  enabled:
                    default: true
                    description: If false, the operator sets no replica count, so that you or another autoscaler
                      can.
                    type: boolean
                  minReplicas:
                    default: 1
                    description: The minimum number of replicas. With 0, an idle service scales to zero until the
                      next request.
                    format: int32
                    minimum: 0
                    type: integer
                  maxReplicas:
                    default: 8
                    description: The maximum number of replicas.
                    format: int32
                    minimum: 1
                    type: integer
                  targetKVCacheUtilization:
                    default: 80
                    description: Scale up when the replicas' mean KV cache utilization exceeds this percentage.
                    maximum: 100
                    minimum: 1
                    type: integer
                  targetQueueDepth:
                    default: 4
                    description: Scale up when the number of queued requests per replica exceeds this.
                    format: int32
                    minimum: 1
                    type: integer
                  targetTimeToFirstToken:
                    default: 5s
                    description: The time to first token (TTFT) target of the autoscaler and the routers, such as
                      500ms or 2s.
                    maxLength: 12
                    pattern: ^([1-9][0-9]*(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)(ms|s|m)$
                    type: string
                  scaleDownDelaySeconds:
                    maximum: 86400
                    minimum: 0
                    type: integer
                    description: 'The scale-down stabilization window, and the idle time before scaling to zero.
                      Default: the start-up

                      time plus 55 for the window, with 600 of burst history, and 300 for the idle time.'
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                default:
                  enabled: true
                  minReplicas: 1
                  maxReplicas: 8
                  targetKVCacheUtilization: 80
                  targetQueueDepth: 4
                  targetTimeToFirstToken: 5s
                description: The bounds and targets of the replica count.
              replicas:
                minimum: 0
                type: integer
                description: 'The replica count while autoscaling is off, as `kubectl scale` sets it. Default: the
                  current count.'
                format: int32
              prefill:
                properties:
                  minPromptTokens:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The minimum estimated number of uncached tokens for a prompt to use the prefill
                      pool. Default: 256.'
                  minReplicas:
                    default: 1
                    description: The minimum number of prefill replicas. While none is ready, the decode replicas
                      run prefill.
                    format: int32
                    minimum: 0
                    type: integer
                  maxReplicas:
                    default: 8
                    description: The maximum number of prefill replicas.
                    format: int32
                    minimum: 1
                    type: integer
                  targetQueuedTokens:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'Scale up when queued prompt tokens per replica exceed this. Default: 16384; on
                      a CPU, 2048.'
                  resources:
                    properties:
                      requests:
                        properties:
                          cpu:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Cores, such as 4 or 500m.
                          memory:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Host memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which stores the weights downloaded from the Hub.
                        type: object
                        description: The resources that the scheduler reserves.
                      limits:
                        properties:
                          cpu:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Cores, such as 4 or 500m.
                          memory:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Host memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which stores the weights downloaded from the Hub.
                        type: object
                        description: The maximum resources that a pod may use.
                    type: object
                    description: 'CPU, memory and disk for each prefill replica. Default: those of the decode replicas.'
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                      type: string
                    description: 'Labels that a prefill replica''s node must have. Default: those of the decode
                      replicas.'
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: a key must be a name, or prefix/name
                      rule: self.all(key, key.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$'))
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                description: 'P/D disaggregation: a pool that prefills long prompts and transfers their KV blocks.
                  Default: none.'
              rollout:
                properties:
                  replaceInPlace:
                    default: true
                    description: If there is no capacity for a new pod, delete one old pod first. If false, wait
                      for capacity.
                    type: boolean
                  rollbackAfterSeconds:
                    default: 120
                    description: The minimum age of a persistently failing new pod before rolling back to the last
                      ready revision.
                    format: int32
                    minimum: 1
                    type: integer
                type: object
                default:
                  replaceInPlace: true
                  rollbackAfterSeconds: 120
                description: The rolling update and rollback policy.
              router:
                properties:
                  enabled:
                    default: true
                    description: If false, the Service selects the servers directly, for example for use with your
                      own gateway.
                    type: boolean
                  replicas:
                    default: 2
                    description: The number of routers.
                    format: int32
                    minimum: 1
                    type: integer
                  queueTimeout:
                    maximum: 86400
                    minimum: 1
                    type: integer
                    description: 'Seconds that a request may be queued. It must exceed the cold start time. Default:
                      900.'
                  resources:
                    properties:
                      requests:
                        properties:
                          cpu:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Cores, such as 4 or 500m.
                          memory:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Host memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which stores the weights downloaded from the Hub.
                        type: object
                        description: The resources that the scheduler reserves.
                      limits:
                        properties:
                          cpu:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Cores, such as 4 or 500m.
                          memory:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Host memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which stores the weights downloaded from the Hub.
                        type: object
                        description: The maximum resources that a pod may use.
                    type: object
                    description: 'CPU and memory for each router. Default: requests of 100m and 128Mi, and a limit
                      of 1Gi.'
                type: object
                default:
                  enabled: true
                  replicas: 2
                description: The routers, which queue requests in front of the replicas.
              service:
                properties:
                  type:
                    default: ClusterIP
                    description: NodePort and LoadBalancer expose the model outside the cluster, so set `apiKeySecretRef`
                      with them.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    type: string
                  annotations:
                    additionalProperties:
                      maxLength: 4096
                      type: string
                    description: Annotations for the Service, such as those that request an internal load balancer.
                    maxProperties: 64
                    type: object
                    x-kubernetes-validations:
                    - message: a key must be a name, or prefix/name
                      rule: self.all(key, key.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$'))
                type: object
                default:
                  type: ClusterIP
                description: The Service that clients call.
              apiKeySecretRef:
                properties:
                  name:
                    description: A Secret in the LLMService's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  key:
                    default: token
                    description: The key in that Secret.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                required:
                - name
                type: object
                description: 'The API key that clients must send. You must have permission to read this Secret.
                  Default: none.'
              resources:
                properties:
                  requests:
                    properties:
                      cpu:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Cores, such as 4 or 500m.
                      memory:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Host memory, such as 16Gi.
                      ephemeral-storage:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Local disk, which stores the weights downloaded from the Hub.
                    type: object
                    description: The resources that the scheduler reserves.
                  limits:
                    properties:
                      cpu:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Cores, such as 4 or 500m.
                      memory:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Host memory, such as 16Gi.
                      ephemeral-storage:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Local disk, which stores the weights downloaded from the Hub.
                    type: object
                    description: The maximum resources that a pod may use.
                type: object
                description: 'CPU, memory and disk per replica. Default: memory and disk requests estimated from
                  the model''s name.'
              env:
                description: Environment variables for the servers.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    value:
                      maxLength: 32768
                      type: string
                      description: The literal value. $(NAME) is not expanded.
                    valueFrom:
                      properties:
                        secretKeyRef:
                          properties:
                            name:
                              description: A Secret in the LLMService's namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              default: token
                              description: The key in that Secret.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                          required:
                          - name
                          type: object
                          description: You must have permission to read this Secret.
                      required:
                      - secretKeyRef
                      type: object
                      description: The source of the value.
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: specify either value or valueFrom
                    rule: has(self.value) != has(self.valueFrom)
                maxItems: 100
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              image:
                maxLength: 1024
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_./:@]*$
                type: string
                description: 'The servers'' image, whose entry point is `pagetide`. Default: the chart''s, for GPUs
                  or the CPU.'
              imagePullSecrets:
                description: 'For servers and routers. Default: those of the namespace''s default ServiceAccount.'
                items:
                  properties:
                    name:
                      description: A Secret in the LLMService's namespace. You must have permission to read it.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              labels:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                  type: string
                description: Labels for the server pods.
                maxProperties: 64
                type: object
                x-kubernetes-validations:
                - message: a key must be a name, or prefix/name
                  rule: self.all(key, key.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$'))
                - message: the operator sets pagetide.io/*, and app.kubernetes.io/name, instance, component and
                    managed-by
                  rule: self.all(key, !key.matches('^(pagetide[.]io/.*|app[.]kubernetes[.]io/(name|instance|component|managed-by)|pod-template-hash)$'))
                - message: a pod's AppArmor and seccomp profiles cannot be changed
                  rule: self.all(key, !key.matches('security[.](alpha|beta)[.]kubernetes[.]io/'))
              annotations:
                additionalProperties:
                  maxLength: 4096
                  type: string
                description: Annotations for the server pods.
                maxProperties: 64
                type: object
                x-kubernetes-validations:
                - message: a key must be a name, or prefix/name
                  rule: self.all(key, key.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$'))
                - message: the operator sets pagetide.io/*, and app.kubernetes.io/name, instance, component and
                    managed-by
                  rule: self.all(key, !key.matches('^(pagetide[.]io/.*|app[.]kubernetes[.]io/(name|instance|component|managed-by)|pod-template-hash)$'))
                - message: a pod's AppArmor and seccomp profiles cannot be changed
                  rule: self.all(key, !key.matches('security[.](alpha|beta)[.]kubernetes[.]io/'))
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                  type: string
                description: Labels that a server's node must have.
                maxProperties: 64
                type: object
                x-kubernetes-validations:
                - message: a key must be a name, or prefix/name
                  rule: self.all(key, key.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?$'))
              tolerations:
                description: The servers' tolerations, as in a Pod, in addition to that of the GPU taint.
                items:
                  properties:
                    key:
                      type: string
                      description: 'The taint''s key. Default: any.'
                    operator:
                      default: Equal
                      description: Exists matches any value.
                      enum:
                      - Equal
                      - Exists
                      type: string
                    value:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                      type: string
                      description: The taint's value.
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: 'The taint''s effect. Default: any.'
                    tolerationSeconds:
                      type: integer
                      description: 'How long the pod tolerates a NoExecute taint before it is evicted. Default:
                        indefinitely.'
                  type: object
                  x-kubernetes-validations:
                  - message: operator Equal requires a key, and Exists accepts no value
                    rule: 'self.operator == ''Exists'' ? !has(self.value) : has(self.key)'
                maxItems: 64
                type: array
              affinity:
                description: The servers' affinity, as in a Pod. They also have a soft topology spread constraint
                  across nodes.
                properties:
                  nodeAffinity:
                    description: Node affinity is a group of node affinity scheduling rules.
                    properties:
                      preferredDuringSchedulingIgnoredDuringExecution:
                        items:
                          description: An empty preferred scheduling term matches all objects with implicit weight
                            0 (i.e. it's a no-op). A null preferred scheduling term matches no objects (i.e. is
                            also a no-op).
                          properties:
                            preference:
                              description: A null or empty node selector term matches no objects. The requirements
                                of them are ANDed. The TopologySelectorTerm type implements a subset of the NodeSelectorTerm.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A node selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: The label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: Represents a key's relationship to a set of values. Valid operators
                                          are In, NotIn, Exists, DoesNotExist. Gt, and Lt.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: An array of string values. If the operator is In or NotIn,
                                          the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                          the values array must be empty. If the operator is Gt or Lt, the values
                                          array must have a single element, which will be interpreted as an integer.
                                          This array is replaced during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: A list of node selector requirements by node's labels.
                                matchFields:
                                  items:
                                    description: A node selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: The label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: Represents a key's relationship to a set of values. Valid operators
                                          are In, NotIn, Exists, DoesNotExist. Gt, and Lt.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: An array of string values. If the operator is In or NotIn,
                                          the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                          the values array must be empty. If the operator is Gt or Lt, the values
                                          array must have a single element, which will be interpreted as an integer.
                                          This array is replaced during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: A list of node selector requirements by node's fields.
                              type: object
                            weight:
                              description: Weight associated with matching the corresponding nodeSelectorTerm, in
                                the range 1-100.
                              type: integer
                              minimum: 1
                              maximum: 100
                          required:
                          - preference
                          - weight
                          type: object
                        type: array
                        description: The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                          expressions specified by this field, but it may choose a node that violates one or more
                          of the expressions. The node that is most preferred is the one with the greatest sum of
                          weights, i.e. for each node that meets all of the scheduling requirements (resource request,
                          requiredDuringScheduling affinity expressions, etc.), compute a sum by iterating through
                          the elements of this field and adding "weight" to the sum if the node matches the corresponding
                          matchExpressions; the node(s) with the highest sum are the most preferred.
                      requiredDuringSchedulingIgnoredDuringExecution:
                        description: A node selector represents the union of the results of one or more label queries
                          over a set of nodes; that is, it represents the OR of the selectors represented by the
                          node selector terms.
                        properties:
                          nodeSelectorTerms:
                            description: Required. A list of node selector terms. The terms are ORed.
                            items:
                              description: A null or empty node selector term matches no objects. The requirements
                                of them are ANDed. The TopologySelectorTerm type implements a subset of the NodeSelectorTerm.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A node selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: The label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: Represents a key's relationship to a set of values. Valid operators
                                          are In, NotIn, Exists, DoesNotExist. Gt, and Lt.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: An array of string values. If the operator is In or NotIn,
                                          the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                          the values array must be empty. If the operator is Gt or Lt, the values
                                          array must have a single element, which will be interpreted as an integer.
                                          This array is replaced during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: A list of node selector requirements by node's labels.
                                matchFields:
                                  items:
                                    description: A node selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: The label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: Represents a key's relationship to a set of values. Valid operators
                                          are In, NotIn, Exists, DoesNotExist. Gt, and Lt.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: An array of string values. If the operator is In or NotIn,
                                          the values array must be non-empty. If the operator is Exists or DoesNotExist,
                                          the values array must be empty. If the operator is Gt or Lt, the values
                                          array must have a single element, which will be interpreted as an integer.
                                          This array is replaced during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: A list of node selector requirements by node's fields.
                              type: object
                            type: array
                        required:
                        - nodeSelectorTerms
                        type: object
                    type: object
                  podAffinity:
                    description: Pod affinity is a group of inter pod affinity scheduling rules.
                    properties:
                      preferredDuringSchedulingIgnoredDuringExecution:
                        items:
                          description: The weights of all of the matched WeightedPodAffinityTerm fields are added
                            per-node to find the most preferred node(s)
                          properties:
                            podAffinityTerm:
                              description: Defines a set of pods (namely those matching the labelSelector relative
                                to the given namespace(s)) that this pod should be co-located (affinity) or not
                                co-located (anti-affinity) with, where co-located is defined as running on a node
                                whose value of the label with key <topologyKey> matches that of any node on which
                                a pod of the set of pods is running
                              properties:
                                labelSelector:
                                  description: A label selector is a label query over a set of resources. The result
                                    of matchLabels and matchExpressions are ANDed. An empty label selector matches
                                    all objects. A null label selector matches no objects.
                                  properties:
                                    matchExpressions:
                                      items:
                                        description: A label selector requirement is a selector that contains values,
                                          a key, and an operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: operator represents a key's relationship to a set of values.
                                              Valid operators are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                          values:
                                            items:
                                              type: string
                                            type: array
                                            description: values is an array of string values. If the operator is
                                              In or NotIn, the values array must be non-empty. If the operator is
                                              Exists or DoesNotExist, the values array must be empty. This array
                                              is replaced during a strategic merge patch.
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                      description: matchExpressions is a list of label selector requirements. The
                                        requirements are ANDed.
                                    matchLabels:
                                      additionalProperties:
                                        maxLength: 63
                                        pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                        type: string
                                      type: object
                                      description: matchLabels is a map of {key,value} pairs. A single {key,value}
                                        in the matchLabels map is equivalent to an element of matchExpressions,
                                        whose key field is "key", the operator is "In", and the values array contains
                                        only "value". The requirements are ANDed.
                                  type: object
                                matchLabelKeys:
                                  items:
                                    type: string
                                  type: array
                                  description: MatchLabelKeys is a set of pod label keys to select which pods will
                                    be taken into consideration. The keys are used to lookup values from the incoming
                                    pod labels, those key-value labels are merged with `labelSelector` as `key in
                                    (value)` to select the group of existing pods which pods will be taken into
                                    consideration for the incoming pod's pod (anti) affinity. Keys that don't exist
                                    in the incoming pod labels will be ignored. The default value is empty. The
                                    same key is forbidden to exist in both matchLabelKeys and labelSelector. Also,
                                    matchLabelKeys cannot be set when labelSelector isn't set.
                                mismatchLabelKeys:
                                  items:
                                    type: string
                                  type: array
                                  description: MismatchLabelKeys is a set of pod label keys to select which pods
                                    will be taken into consideration. The keys are used to lookup values from the
                                    incoming pod labels, those key-value labels are merged with `labelSelector`
                                    as `key notin (value)` to select the group of existing pods which pods will
                                    be taken into consideration for the incoming pod's pod (anti) affinity. Keys
                                    that don't exist in the incoming pod labels will be ignored. The default value
                                    is empty. The same key is forbidden to exist in both mismatchLabelKeys and labelSelector.
                                    Also, mismatchLabelKeys cannot be set when labelSelector isn't set.
                                namespaceSelector:
                                  description: A label selector is a label query over a set of resources. The result
                                    of matchLabels and matchExpressions are ANDed. An empty label selector matches
                                    all objects. A null label selector matches no objects.
                                  properties:
                                    matchExpressions:
                                      items:
                                        description: A label selector requirement is a selector that contains values,
                                          a key, and an operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: operator represents a key's relationship to a set of values.
                                              Valid operators are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                          values:
                                            items:
                                              type: string
                                            type: array
                                            description: values is an array of string values. If the operator is
                                              In or NotIn, the values array must be non-empty. If the operator is
                                              Exists or DoesNotExist, the values array must be empty. This array
                                              is replaced during a strategic merge patch.
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                      description: matchExpressions is a list of label selector requirements. The
                                        requirements are ANDed.
                                    matchLabels:
                                      additionalProperties:
                                        maxLength: 63
                                        pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                        type: string
                                      type: object
                                      description: matchLabels is a map of {key,value} pairs. A single {key,value}
                                        in the matchLabels map is equivalent to an element of matchExpressions,
                                        whose key field is "key", the operator is "In", and the values array contains
                                        only "value". The requirements are ANDed.
                                  type: object
                                namespaces:
                                  items:
                                    type: string
                                  type: array
                                  description: namespaces specifies a static list of namespace names that the term
                                    applies to. The term is applied to the union of the namespaces listed in this
                                    field and the ones selected by namespaceSelector. null or empty namespaces list
                                    and null namespaceSelector means "this pod's namespace".
                                topologyKey:
                                  description: This pod should be co-located (affinity) or not co-located (anti-affinity)
                                    with the pods matching the labelSelector in the specified namespaces, where
                                    co-located is defined as running on a node whose value of the label with key
                                    topologyKey matches that of any node on which any of the selected pods is running.
                                    Empty topologyKey is not allowed.
                                  type: string
                              required:
                              - topologyKey
                              type: object
                            weight:
                              description: weight associated with matching the corresponding podAffinityTerm, in
                                the range 1-100.
                              type: integer
                              minimum: 1
                              maximum: 100
                          required:
                          - podAffinityTerm
                          - weight
                          type: object
                        type: array
                        description: The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                          expressions specified by this field, but it may choose a node that violates one or more
                          of the expressions. The node that is most preferred is the one with the greatest sum of
                          weights, i.e. for each node that meets all of the scheduling requirements (resource request,
                          requiredDuringScheduling affinity expressions, etc.), compute a sum by iterating through
                          the elements of this field and adding "weight" to the sum if the node has pods which matches
                          the corresponding podAffinityTerm; the node(s) with the highest sum are the most preferred.
                      requiredDuringSchedulingIgnoredDuringExecution:
                        items:
                          description: Defines a set of pods (namely those matching the labelSelector relative to
                            the given namespace(s)) that this pod should be co-located (affinity) or not co-located
                            (anti-affinity) with, where co-located is defined as running on a node whose value of
                            the label with key <topologyKey> matches that of any node on which a pod of the set
                            of pods is running
                          properties:
                            labelSelector:
                              description: A label selector is a label query over a set of resources. The result
                                of matchLabels and matchExpressions are ANDed. An empty label selector matches all
                                objects. A null label selector matches no objects.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A label selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: key is the label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: operator represents a key's relationship to a set of values.
                                          Valid operators are In, NotIn, Exists and DoesNotExist.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: values is an array of string values. If the operator is In
                                          or NotIn, the values array must be non-empty. If the operator is Exists
                                          or DoesNotExist, the values array must be empty. This array is replaced
                                          during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: matchExpressions is a list of label selector requirements. The requirements
                                    are ANDed.
                                matchLabels:
                                  additionalProperties:
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                    type: string
                                  type: object
                                  description: matchLabels is a map of {key,value} pairs. A single {key,value} in
                                    the matchLabels map is equivalent to an element of matchExpressions, whose key
                                    field is "key", the operator is "In", and the values array contains only "value".
                                    The requirements are ANDed.
                              type: object
                            matchLabelKeys:
                              items:
                                type: string
                              type: array
                              description: MatchLabelKeys is a set of pod label keys to select which pods will be
                                taken into consideration. The keys are used to lookup values from the incoming pod
                                labels, those key-value labels are merged with `labelSelector` as `key in (value)`
                                to select the group of existing pods which pods will be taken into consideration
                                for the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming
                                pod labels will be ignored. The default value is empty. The same key is forbidden
                                to exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                set when labelSelector isn't set.
                            mismatchLabelKeys:
                              items:
                                type: string
                              type: array
                              description: MismatchLabelKeys is a set of pod label keys to select which pods will
                                be taken into consideration. The keys are used to lookup values from the incoming
                                pod labels, those key-value labels are merged with `labelSelector` as `key notin
                                (value)` to select the group of existing pods which pods will be taken into consideration
                                for the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming
                                pod labels will be ignored. The default value is empty. The same key is forbidden
                                to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys cannot
                                be set when labelSelector isn't set.
                            namespaceSelector:
                              description: A label selector is a label query over a set of resources. The result
                                of matchLabels and matchExpressions are ANDed. An empty label selector matches all
                                objects. A null label selector matches no objects.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A label selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: key is the label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: operator represents a key's relationship to a set of values.
                                          Valid operators are In, NotIn, Exists and DoesNotExist.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: values is an array of string values. If the operator is In
                                          or NotIn, the values array must be non-empty. If the operator is Exists
                                          or DoesNotExist, the values array must be empty. This array is replaced
                                          during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: matchExpressions is a list of label selector requirements. The requirements
                                    are ANDed.
                                matchLabels:
                                  additionalProperties:
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                    type: string
                                  type: object
                                  description: matchLabels is a map of {key,value} pairs. A single {key,value} in
                                    the matchLabels map is equivalent to an element of matchExpressions, whose key
                                    field is "key", the operator is "In", and the values array contains only "value".
                                    The requirements are ANDed.
                              type: object
                            namespaces:
                              items:
                                type: string
                              type: array
                              description: namespaces specifies a static list of namespace names that the term applies
                                to. The term is applied to the union of the namespaces listed in this field and
                                the ones selected by namespaceSelector. null or empty namespaces list and null namespaceSelector
                                means "this pod's namespace".
                            topologyKey:
                              description: This pod should be co-located (affinity) or not co-located (anti-affinity)
                                with the pods matching the labelSelector in the specified namespaces, where co-located
                                is defined as running on a node whose value of the label with key topologyKey matches
                                that of any node on which any of the selected pods is running. Empty topologyKey
                                is not allowed.
                              type: string
                          required:
                          - topologyKey
                          type: object
                        type: array
                        description: If the affinity requirements specified by this field are not met at scheduling
                          time, the pod will not be scheduled onto the node. If the affinity requirements specified
                          by this field cease to be met at some point during pod execution (e.g. due to a pod label
                          update), the system may or may not try to eventually evict the pod from its node. When
                          there are multiple elements, the lists of nodes corresponding to each podAffinityTerm
                          are intersected, i.e. all terms must be satisfied.
                    type: object
                  podAntiAffinity:
                    description: Pod anti affinity is a group of inter pod anti affinity scheduling rules.
                    properties:
                      preferredDuringSchedulingIgnoredDuringExecution:
                        items:
                          description: The weights of all of the matched WeightedPodAffinityTerm fields are added
                            per-node to find the most preferred node(s)
                          properties:
                            podAffinityTerm:
                              description: Defines a set of pods (namely those matching the labelSelector relative
                                to the given namespace(s)) that this pod should be co-located (affinity) or not
                                co-located (anti-affinity) with, where co-located is defined as running on a node
                                whose value of the label with key <topologyKey> matches that of any node on which
                                a pod of the set of pods is running
                              properties:
                                labelSelector:
                                  description: A label selector is a label query over a set of resources. The result
                                    of matchLabels and matchExpressions are ANDed. An empty label selector matches
                                    all objects. A null label selector matches no objects.
                                  properties:
                                    matchExpressions:
                                      items:
                                        description: A label selector requirement is a selector that contains values,
                                          a key, and an operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: operator represents a key's relationship to a set of values.
                                              Valid operators are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                          values:
                                            items:
                                              type: string
                                            type: array
                                            description: values is an array of string values. If the operator is
                                              In or NotIn, the values array must be non-empty. If the operator is
                                              Exists or DoesNotExist, the values array must be empty. This array
                                              is replaced during a strategic merge patch.
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                      description: matchExpressions is a list of label selector requirements. The
                                        requirements are ANDed.
                                    matchLabels:
                                      additionalProperties:
                                        maxLength: 63
                                        pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                        type: string
                                      type: object
                                      description: matchLabels is a map of {key,value} pairs. A single {key,value}
                                        in the matchLabels map is equivalent to an element of matchExpressions,
                                        whose key field is "key", the operator is "In", and the values array contains
                                        only "value". The requirements are ANDed.
                                  type: object
                                matchLabelKeys:
                                  items:
                                    type: string
                                  type: array
                                  description: MatchLabelKeys is a set of pod label keys to select which pods will
                                    be taken into consideration. The keys are used to lookup values from the incoming
                                    pod labels, those key-value labels are merged with `labelSelector` as `key in
                                    (value)` to select the group of existing pods which pods will be taken into
                                    consideration for the incoming pod's pod (anti) affinity. Keys that don't exist
                                    in the incoming pod labels will be ignored. The default value is empty. The
                                    same key is forbidden to exist in both matchLabelKeys and labelSelector. Also,
                                    matchLabelKeys cannot be set when labelSelector isn't set.
                                mismatchLabelKeys:
                                  items:
                                    type: string
                                  type: array
                                  description: MismatchLabelKeys is a set of pod label keys to select which pods
                                    will be taken into consideration. The keys are used to lookup values from the
                                    incoming pod labels, those key-value labels are merged with `labelSelector`
                                    as `key notin (value)` to select the group of existing pods which pods will
                                    be taken into consideration for the incoming pod's pod (anti) affinity. Keys
                                    that don't exist in the incoming pod labels will be ignored. The default value
                                    is empty. The same key is forbidden to exist in both mismatchLabelKeys and labelSelector.
                                    Also, mismatchLabelKeys cannot be set when labelSelector isn't set.
                                namespaceSelector:
                                  description: A label selector is a label query over a set of resources. The result
                                    of matchLabels and matchExpressions are ANDed. An empty label selector matches
                                    all objects. A null label selector matches no objects.
                                  properties:
                                    matchExpressions:
                                      items:
                                        description: A label selector requirement is a selector that contains values,
                                          a key, and an operator that relates the key and values.
                                        properties:
                                          key:
                                            description: key is the label key that the selector applies to.
                                            type: string
                                          operator:
                                            description: operator represents a key's relationship to a set of values.
                                              Valid operators are In, NotIn, Exists and DoesNotExist.
                                            type: string
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                          values:
                                            items:
                                              type: string
                                            type: array
                                            description: values is an array of string values. If the operator is
                                              In or NotIn, the values array must be non-empty. If the operator is
                                              Exists or DoesNotExist, the values array must be empty. This array
                                              is replaced during a strategic merge patch.
                                        required:
                                        - key
                                        - operator
                                        type: object
                                      type: array
                                      description: matchExpressions is a list of label selector requirements. The
                                        requirements are ANDed.
                                    matchLabels:
                                      additionalProperties:
                                        maxLength: 63
                                        pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                        type: string
                                      type: object
                                      description: matchLabels is a map of {key,value} pairs. A single {key,value}
                                        in the matchLabels map is equivalent to an element of matchExpressions,
                                        whose key field is "key", the operator is "In", and the values array contains
                                        only "value". The requirements are ANDed.
                                  type: object
                                namespaces:
                                  items:
                                    type: string
                                  type: array
                                  description: namespaces specifies a static list of namespace names that the term
                                    applies to. The term is applied to the union of the namespaces listed in this
                                    field and the ones selected by namespaceSelector. null or empty namespaces list
                                    and null namespaceSelector means "this pod's namespace".
                                topologyKey:
                                  description: This pod should be co-located (affinity) or not co-located (anti-affinity)
                                    with the pods matching the labelSelector in the specified namespaces, where
                                    co-located is defined as running on a node whose value of the label with key
                                    topologyKey matches that of any node on which any of the selected pods is running.
                                    Empty topologyKey is not allowed.
                                  type: string
                              required:
                              - topologyKey
                              type: object
                            weight:
                              description: weight associated with matching the corresponding podAffinityTerm, in
                                the range 1-100.
                              type: integer
                              minimum: 1
                              maximum: 100
                          required:
                          - podAffinityTerm
                          - weight
                          type: object
                        type: array
                        description: The scheduler will prefer to schedule pods to nodes that satisfy the anti-affinity
                          expressions specified by this field, but it may choose a node that violates one or more
                          of the expressions. The node that is most preferred is the one with the greatest sum of
                          weights, i.e. for each node that meets all of the scheduling requirements (resource request,
                          requiredDuringScheduling anti-affinity expressions, etc.), compute a sum by iterating
                          through the elements of this field and subtracting "weight" from the sum if the node has
                          pods which matches the corresponding podAffinityTerm; the node(s) with the highest sum
                          are the most preferred.
                      requiredDuringSchedulingIgnoredDuringExecution:
                        items:
                          description: Defines a set of pods (namely those matching the labelSelector relative to
                            the given namespace(s)) that this pod should be co-located (affinity) or not co-located
                            (anti-affinity) with, where co-located is defined as running on a node whose value of
                            the label with key <topologyKey> matches that of any node on which a pod of the set
                            of pods is running
                          properties:
                            labelSelector:
                              description: A label selector is a label query over a set of resources. The result
                                of matchLabels and matchExpressions are ANDed. An empty label selector matches all
                                objects. A null label selector matches no objects.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A label selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: key is the label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: operator represents a key's relationship to a set of values.
                                          Valid operators are In, NotIn, Exists and DoesNotExist.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: values is an array of string values. If the operator is In
                                          or NotIn, the values array must be non-empty. If the operator is Exists
                                          or DoesNotExist, the values array must be empty. This array is replaced
                                          during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: matchExpressions is a list of label selector requirements. The requirements
                                    are ANDed.
                                matchLabels:
                                  additionalProperties:
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                    type: string
                                  type: object
                                  description: matchLabels is a map of {key,value} pairs. A single {key,value} in
                                    the matchLabels map is equivalent to an element of matchExpressions, whose key
                                    field is "key", the operator is "In", and the values array contains only "value".
                                    The requirements are ANDed.
                              type: object
                            matchLabelKeys:
                              items:
                                type: string
                              type: array
                              description: MatchLabelKeys is a set of pod label keys to select which pods will be
                                taken into consideration. The keys are used to lookup values from the incoming pod
                                labels, those key-value labels are merged with `labelSelector` as `key in (value)`
                                to select the group of existing pods which pods will be taken into consideration
                                for the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming
                                pod labels will be ignored. The default value is empty. The same key is forbidden
                                to exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                set when labelSelector isn't set.
                            mismatchLabelKeys:
                              items:
                                type: string
                              type: array
                              description: MismatchLabelKeys is a set of pod label keys to select which pods will
                                be taken into consideration. The keys are used to lookup values from the incoming
                                pod labels, those key-value labels are merged with `labelSelector` as `key notin
                                (value)` to select the group of existing pods which pods will be taken into consideration
                                for the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming
                                pod labels will be ignored. The default value is empty. The same key is forbidden
                                to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys cannot
                                be set when labelSelector isn't set.
                            namespaceSelector:
                              description: A label selector is a label query over a set of resources. The result
                                of matchLabels and matchExpressions are ANDed. An empty label selector matches all
                                objects. A null label selector matches no objects.
                              properties:
                                matchExpressions:
                                  items:
                                    description: A label selector requirement is a selector that contains values,
                                      a key, and an operator that relates the key and values.
                                    properties:
                                      key:
                                        description: key is the label key that the selector applies to.
                                        type: string
                                      operator:
                                        description: operator represents a key's relationship to a set of values.
                                          Valid operators are In, NotIn, Exists and DoesNotExist.
                                        type: string
                                        enum:
                                        - In
                                        - NotIn
                                        - Exists
                                        - DoesNotExist
                                        - Gt
                                        - Lt
                                      values:
                                        items:
                                          type: string
                                        type: array
                                        description: values is an array of string values. If the operator is In
                                          or NotIn, the values array must be non-empty. If the operator is Exists
                                          or DoesNotExist, the values array must be empty. This array is replaced
                                          during a strategic merge patch.
                                    required:
                                    - key
                                    - operator
                                    type: object
                                  type: array
                                  description: matchExpressions is a list of label selector requirements. The requirements
                                    are ANDed.
                                matchLabels:
                                  additionalProperties:
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$
                                    type: string
                                  type: object
                                  description: matchLabels is a map of {key,value} pairs. A single {key,value} in
                                    the matchLabels map is equivalent to an element of matchExpressions, whose key
                                    field is "key", the operator is "In", and the values array contains only "value".
                                    The requirements are ANDed.
                              type: object
                            namespaces:
                              items:
                                type: string
                              type: array
                              description: namespaces specifies a static list of namespace names that the term applies
                                to. The term is applied to the union of the namespaces listed in this field and
                                the ones selected by namespaceSelector. null or empty namespaces list and null namespaceSelector
                                means "this pod's namespace".
                            topologyKey:
                              description: This pod should be co-located (affinity) or not co-located (anti-affinity)
                                with the pods matching the labelSelector in the specified namespaces, where co-located
                                is defined as running on a node whose value of the label with key topologyKey matches
                                that of any node on which any of the selected pods is running. Empty topologyKey
                                is not allowed.
                              type: string
                          required:
                          - topologyKey
                          type: object
                        type: array
                        description: If the anti-affinity requirements specified by this field are not met at scheduling
                          time, the pod will not be scheduled onto the node. If the anti-affinity requirements specified
                          by this field cease to be met at some point during pod execution (e.g. due to a pod label
                          update), the system may or may not try to eventually evict the pod from its node. When
                          there are multiple elements, the lists of nodes corresponding to each podAffinityTerm
                          are intersected, i.e. all terms must be satisfied.
                    type: object
                type: object
              runtimeClassName:
                maxLength: 253
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
                description: The servers' RuntimeClass, such as nvidia.
              priorityClassName:
                maxLength: 253
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
                description: The PriorityClass of servers and routers.
                x-kubernetes-validations:
                - message: system classes are for the cluster's own pods
                  rule: '!self.startsWith(''system-'')'
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: 'minReplicas: 0 requires the router, which queues requests during a cold start'
              rule: self.router.enabled || self.autoscaling.minReplicas > 0
            - message: 'engine.tensorParallelSize differs from gpus: omit it, and set gpus instead'
              rule: self.gpus == 0 || self.?engine.?tensorParallelSize.orValue(self.gpus) == self.gpus
            - message: prefill requires the router, which dispatches to it
              rule: '!has(self.prefill) || self.router.enabled'
            - message: prefill requires prefix caching, which KV transfer uses
              rule: '!has(self.prefill) || !has(self.engine) || (self.engine.?enablePrefixCaching.orValue(true)
                && !(has(self.engine.extraArgs) && ''--no-enable-prefix-caching'' in self.engine.extraArgs))'
            - message: prefill transfers one device's KV cache, so it is incompatible with tensor parallelism
              rule: '!has(self.prefill) || (self.gpus <= 1 && self.?engine.?tensorParallelSize.orValue(1) == 1)'
            - message: 'the autoscaler sets the replica count: first set autoscaling.enabled to false'
              optionalOldSelf: true
              rule: '!self.autoscaling.enabled || !has(self.replicas) || (oldSelf.hasValue() && has(oldSelf.value().replicas)
                && oldSelf.value().replicas == self.replicas)'
            description: The desired state.
          status:
            properties:
              kvCacheUtilization:
                type: integer
                description: The replicas' mean KV cache utilization, in percent. Updated at most every 10 s.
              waitingRequests:
                type: integer
                description: The number of requests queued in routers and replicas. Updated at most every 10 s.
              startupSeconds:
                type: number
                description: The time from a replica being scheduled until it is ready, including any download.
              lastScale:
                properties:
                  time:
                    description: When the replica count changed.
                    format: date-time
                    type: string
                  reason:
                    description: The old and new replica counts, and the cause of the change.
                    type: string
                required:
                - time
                - reason
                type: object
                description: The autoscaler's latest change to a replica count.
              observedGeneration:
                type: integer
                description: The metadata.generation that the status is based on.
              url:
                type: string
                description: The base URL for OpenAI clients in the cluster.
              desiredReplicas:
                type: integer
                description: The desired number of replicas.
              readyReplicas:
                type: integer
                description: The number of ready replicas.
              replicas:
                type: integer
                description: The number of replicas that exist and are not terminating.
              desiredPrefillReplicas:
                type: integer
                description: The desired number of prefill replicas.
              readyPrefillReplicas:
                type: integer
                description: The number of ready prefill replicas.
              selector:
                type: string
                description: The label selector of the replicas' pods, for an HPA.
              commits:
                additionalProperties:
                  type: string
                type: object
                description: The commit that every replica loads, for each Hub model as NAME@REVISION.
              rollout:
                properties:
                  release:
                    description: The revision that the spec specifies. The ControllerRevision NAME-REVISION stores
                      its pod templates.
                    type: integer
                  lastReady:
                    type: integer
                    description: The latest revision whose pods became ready.
                  failure:
                    type: string
                    description: Why `release` was rolled back to `lastReady`.
                  inPlace:
                    additionalProperties:
                      type: integer
                    type: object
                    description: For each component that is being replaced in place, the minimum number of ready
                      pods.
                required:
                - release
                type: object
                description: The revisions of the pod templates in use.
              conditions:
                description: 'Ready: the service can respond to requests. UpToDate: every desired pod is ready and
                  has the current

                  spec. Scalable: no volume restricts the replicas to one node.'
                items:
                  properties:
                    type:
                      description: Ready, UpToDate or Scalable.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause of the status, as one CamelCase word.
                      type: string
                    message:
                      description: The cause of the status, in human-readable form.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that the condition is based on.
                      type: integer
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            description: The state that the operator last observed.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')
          message: 'the name becomes a host name: at most 50 lower-case letters, digits and dashes, starting with
            a letter'
