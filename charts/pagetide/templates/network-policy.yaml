{{- define "pagetide.operatorAsPeer" }}
namespaceSelector:
  matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
podSelector:
  matchLabels: {{- include "pagetide.selector" . | nindent 4 }}
{{- end }}

{{- /* This policy protects the operator's metrics. The operator itself creates one for each service. */}}
{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pagetide.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pagetide.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* An empty `from` would admit everyone. */}}
  {{- with .Values.networkPolicy.peers }}
  ingress:
    - {from: {{ toJson . }}, ports: [{port: health}]}
  {{- end }}
{{- end }}
