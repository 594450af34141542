{{- $registry := required "Set image.registry to the REGISTRY that `make images` pushed to" .Values.image.registry }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toString }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pagetide.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  # Two operators at once would both autoscale. Serving goes on while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "pagetide.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pagetide.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "pagetide.name" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ printf "%s/pagetide-control:%s" $registry $tag | quote }}
          args:
            - operator
            - {{ printf "--cpu-image=%s/pagetide-server:%s-cpu" $registry $tag | quote }}
            - {{ printf "--cuda-image=%s/pagetide-server:%s-cuda" $registry $tag | quote }}
            - {{ printf "--router-image=%s/pagetide-control:%s" $registry $tag | quote }}
            - --health-port=8080
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
