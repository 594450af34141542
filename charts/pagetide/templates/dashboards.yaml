{{- if (.Values.dashboards).enabled }}
{{- $values := .Values.dashboards }}
{{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-{{ base $path | trimSuffix ".json" }}-dashboard
  namespace: {{ $values.namespace | default $.Release.Namespace | quote }}
  labels: {{ include "pagetide.labelsWith" (list $ ($values.labels | default (dict "grafana_dashboard" "1"))) }}
  {{- with $values.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  pagetide-{{ base $path }}: | {{- toString $content | nindent 4 }}
{{- end }}
{{- end }}
