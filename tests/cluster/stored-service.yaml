# An LLMService and its two Deployments, as version 0.1.0 stored them.
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata: {name: old}
spec:
  model:
    name: smollm2
    volume: {claimName: models, path: smollm2}
  gpus: 0
  engine: {kvCacheMemoryBytes: 536870912}
  autoscaling: {minReplicas: 1, maxReplicas: 8, targetKVCacheUtilization: 80, targetQueueDepth: 4}
  router: {enabled: true, replicas: 1}
  resources: {}
  env:
  - {name: OMP_NUM_THREADS, value: '1'}
status:
  observedGeneration: 1
  desiredReplicas: 1
  readyReplicas: 1
  lastScale: {time: '2027-01-02T00:00:00Z', reason: '2 -> 1: spare for 300 s'}
  conditions:
  - {type: Ready, status: 'True', reason: Serving, message: 1 of 1 replicas and 1 of 1 routers are ready, observedGeneration: 1,
    lastTransitionTime: '2027-01-02T00:00:00Z'}
  - {type: UpToDate, status: 'True', reason: RolledOut, message: 1 of 1 replicas and 1 of 1 routers are ready, observedGeneration: 1,
    lastTransitionTime: '2027-01-02T00:00:00Z'}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: old
  labels: {pagetide.io/service: old, app.kubernetes.io/name: pagetide, app.kubernetes.io/instance: old, app.kubernetes.io/managed-by: pagetide}
spec:
  selector:
    matchLabels: {pagetide.io/service: old, app.kubernetes.io/component: server}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {pagetide.io/service: old, app.kubernetes.io/name: pagetide, app.kubernetes.io/instance: old, app.kubernetes.io/managed-by: pagetide,
        app.kubernetes.io/component: server, pagetide.io/behind-router: 'true'}
    spec:
      containers:
      - name: server
        image: localhost/pagetide-server:test-cpu
        args: [serve, /model/smollm2, --host=0.0.0.0, --port=8000, --device=cpu, --served-model-name=smollm2, --kv-cache-memory-bytes=536870912,
          --shutdown-timeout=300, --behind-router]
        env:
        - {name: OMP_NUM_THREADS, value: '1'}
        resources: {}
        volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
        - {name: model, mountPath: /model, readOnly: true}
        startupProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 1
          failureThreshold: 3600
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 2
          failureThreshold: 3
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 10
          failureThreshold: 3
          timeoutSeconds: 5
        ports:
        - {name: http, containerPort: 8000}
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
      enableServiceLinks: false
      terminationGracePeriodSeconds: 315
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      volumes:
      - name: cache
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: model
        persistentVolumeClaim: {claimName: models, readOnly: true}
  progressDeadlineSeconds: 3600
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: old-router
  labels: {pagetide.io/service: old, app.kubernetes.io/name: pagetide, app.kubernetes.io/instance: old, app.kubernetes.io/managed-by: pagetide}
spec:
  selector:
    matchLabels: {pagetide.io/service: old, app.kubernetes.io/component: router}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {pagetide.io/service: old, app.kubernetes.io/name: pagetide, app.kubernetes.io/instance: old, app.kubernetes.io/managed-by: pagetide,
        app.kubernetes.io/component: router}
    spec:
      containers:
      - name: router
        image: localhost/pagetide-control:test
        args: [route, --host=0.0.0.0, --port=8000, --service=old-servers, --namespace=NAMESPACE, --served-model-name=smollm2,
          --queue-timeout=900, --shutdown-timeout=1200]
        env: []
        resources:
          requests: {cpu: 100m, memory: 128Mi}
          limits: {memory: 1Gi}
        startupProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 1
          failureThreshold: 120
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /ready, port: http}
          periodSeconds: 5
          failureThreshold: 6
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /health, port: http}
          periodSeconds: 20
          failureThreshold: 6
          timeoutSeconds: 15
        ports:
        - {name: http, containerPort: 8000}
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1215
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: old-router
      imagePullSecrets: []
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {pagetide.io/service: old, app.kubernetes.io/component: router}
        matchLabelKeys: [pod-template-hash]
  replicas: 1
