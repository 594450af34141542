{{- $control := include "pagetide.image" (list . "control") }}
{{- $server := include "pagetide.image" (list . "server") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pagetide.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  # Two operators at once would both autoscale. Serving continues while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "pagetide.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "pagetide.labelsWith" (list . .Values.podLabels) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pagetide.name" . }}
      {{- include "pagetide.placement" . | indent 6 }}
      containers:
        - name: operator
          image: {{ quote $control }}
          args:
            - operator
            - {{ printf "--cpu-image=%s-cpu" $server | quote }}
            - {{ printf "--cuda-image=%s-cuda" $server | quote }}
            - {{ print "--router-image=" $control | quote }}
            - --health-port=8080
            {{- if eq (.Values.logFormat | default "text") "json" }}
            - --log-format=json
            {{- end }}
            {{- if .Values.singleNamespace }}
            - --namespace={{ .Release.Namespace }}
            {{- end }}
            {{- with .Values.defaultCache }}
            - {{ print "--default-cache=" (toJson .) | quote }}
            {{- end }}
            {{- if (.Values.networkPolicy).enabled }}
            {{- $operator := include "pagetide.operatorAsPeer" . | fromYaml }}
            - {{ print "--network-policy=" (prepend (.Values.networkPolicy.peers | default list) $operator | toJson) | quote }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          # A high threshold: a restart does not fix CPU starvation, and loses the autoscaler's history.
          livenessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "pagetide.securityContext" . | nindent 12 }}
