# Generated from operator/pagetide_operator/spec.py by `make crds`.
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
                    description: The model's name on the Hugging Face Hub, and the name that clients ask for.
                    maxLength: 253
                    pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./]*$
                    type: string
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'The Hub branch, tag or commit. Default: main.'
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
                    required: &id001
                    - name
                    type: object
                    description: The Hub token, for a gated or private model. You must be allowed to read this Secret.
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
                        description: 'The folder in the volume that holds config.json. Default: the volume''s root.'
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
                - message: revision and tokenSecretRef apply to the Hub, not to a volume
                  rule: '!has(self.volume) || !(has(self.revision) || has(self.tokenSecretRef))'
                description: What to serve.
              gpus:
                default: 1
                description: GPUs for each replica. 0 runs on the CPU.
                maximum: 1
                minimum: 0
                type: integer
              engine:
                properties:
                  dtype:
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    description: 'The type of weights and KV cache. Default: 16 bits.'
                  maxModelLen:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The most tokens in a prompt and its output. Default: the model''s, cut to what
                      KV memory holds.'
                  maxNumSeqs:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The most sequences that a replica runs at once. Default: 256 on a GPU, 32 on a
                      CPU.'
                  maxNumBatchedTokens:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'The most tokens in one step. Default: 8192 on a GPU, 512 on a CPU.'
                  kvCacheMemoryBytes:
                    minimum: 1
                    type: integer
                    description: 'The KV cache''s size. Default: from the free memory.'
                    format: int64
                  gpuMemoryUtilization:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: 'The share of the GPU''s memory to use. Default: 0.92.'
                    minimum: 0
                  enablePrefixCaching:
                    type: boolean
                    description: 'Reuse the KV blocks of prefixes seen before. Default: true.'
                  shutdownTimeout:
                    format: int32
                    minimum: 1
                    type: integer
                    description: 'Seconds that a stopping replica has to finish its requests. Default: 300.'
                type: object
                description: The engine's options. Each is the `pagetide serve` flag of the same name.
              autoscaling:
                properties:
                  minReplicas:
                    default: 1
                    description: The fewest replicas. With 0, an idle service has none until the next request.
                    format: int32
                    minimum: 0
                    type: integer
                  maxReplicas:
                    default: 8
                    description: The most replicas.
                    format: int32
                    minimum: 1
                    type: integer
                  targetKVCacheUtilization:
                    default: 80
                    description: Add replicas when their KV caches are fuller than this on average, in percent.
                    maximum: 100
                    minimum: 1
                    type: integer
                  targetQueueDepth:
                    default: 4
                    description: Add replicas when more requests than this are waiting for each.
                    format: int32
                    minimum: 1
                    type: integer
                  scaleDownDelaySeconds:
                    maximum: 86400
                    minimum: 0
                    type: integer
                    description: 'Remove a replica only after it has been spare for this long. Default: 300.'
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: self.minReplicas <= self.maxReplicas
                default:
                  minReplicas: 1
                  maxReplicas: 8
                  targetKVCacheUtilization: 80
                  targetQueueDepth: 4
                description: The bounds and targets of the replica count.
              router:
                properties:
                  enabled:
                    default: true
                    description: With false, the Service leads straight to the servers, as a gateway of your own
                      may need.
                    type: boolean
                  replicas:
                    default: 2
                    description: How many routers to run.
                    format: int32
                    minimum: 1
                    type: integer
                  queueTimeout:
                    maximum: 86400
                    minimum: 1
                    type: integer
                    description: 'Seconds that a request may wait for a server, which must outlast a start from
                      zero. Default: 900.'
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
                            description: Main memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which holds the weights that come from the Hub.
                        type: object
                        description: What the scheduler reserves.
                      limits:
                        properties:
                          cpu:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Cores, such as 4 or 500m.
                          memory:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Main memory, such as 16Gi.
                          ephemeral-storage:
                            pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                            x-kubernetes-int-or-string: true
                            description: Local disk, which holds the weights that come from the Hub.
                        type: object
                        description: What a replica may not exceed.
                    type: object
                    description: 'CPU and memory for each router. Default: it requests 100m and 128Mi, and may use
                      1Gi.'
                type: object
                default:
                  enabled: true
                  replicas: 2
                description: The routers, which queue requests in front of the replicas.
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
                required: *id001
                type: object
                description: 'The key that clients must send. You must be allowed to read this Secret. Default:
                  none is asked for.'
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
                        description: Main memory, such as 16Gi.
                      ephemeral-storage:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Local disk, which holds the weights that come from the Hub.
                    type: object
                    description: What the scheduler reserves.
                  limits:
                    properties:
                      cpu:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Cores, such as 4 or 500m.
                      memory:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Main memory, such as 16Gi.
                      ephemeral-storage:
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                        x-kubernetes-int-or-string: true
                        description: Local disk, which holds the weights that come from the Hub.
                    type: object
                    description: What a replica may not exceed.
                type: object
                description: CPU, memory and disk for each replica.
              env:
                description: Environment variables for the server, such as HF_ENDPOINT for a mirror of the Hub.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    value:
                      description: Its value, taken literally.
                      maxLength: 32768
                      type: string
                  required:
                  - name
                  - value
                  type: object
                maxItems: 100
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: 'minReplicas: 0 needs the router, which holds the request that wakes the service'
              rule: self.router.enabled || self.autoscaling.minReplicas > 0
            description: What to serve, and how.
          status:
            properties:
              observedGeneration:
                type: integer
                description: The metadata.generation that this describes.
              url:
                type: string
                description: The base URL for OpenAI clients in the cluster.
              desiredReplicas:
                type: integer
                description: Replicas that the autoscaler asks for.
              readyReplicas:
                type: integer
                description: Replicas that answer requests.
              lastScale:
                properties:
                  time:
                    description: When the replica count changed.
                    format: date-time
                    type: string
                  reason:
                    description: From what to what, and why.
                    type: string
                required:
                - time
                - reason
                type: object
                description: The autoscaler's latest change.
              conditions:
                description: Ready and UpToDate.
                items:
                  properties:
                    type:
                      description: 'Ready: a request would be answered. UpToDate: every desired pod is ready, on
                        the current spec.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The metadata.generation that this describes.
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
            description: What the operator last saw.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$')
          message: 'the name becomes a host name: at most 50 lower-case letters, digits and dashes, starting with
            a letter'
