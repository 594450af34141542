{{- /* The dashboards and alerts select by job, namespace, service and component. */}}
{{- define "pagetide.scraping" -}}
{{- with .Values.podMonitor.interval }}
interval: {{ . }}
{{- end }}
relabelings:
  - {targetLabel: job, replacement: pagetide}
  - {targetLabel: service, sourceLabels: [__meta_kubernetes_pod_label_pagetide_io_service]}
  - {targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
{{- end }}

{{- if (.Values.podMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "pagetide.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "pagetide.labelsWith" (list . .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "pagetide.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      # A series about a service has that service's namespace, not the operator's.
      honorLabels: true
      {{- include "pagetide.scraping" . | trim | nindent 6 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-services
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "pagetide.labelsWith" (list . .Values.podMonitor.labels) }}
spec:
  namespaceSelector: {any: {{ not .Values.singleNamespace }}}
  # Every pod of every service, whatever its component.
  selector:
    matchExpressions: [{key: pagetide.io/service, operator: Exists}]
  podMetricsEndpoints:
    - port: http
      {{- include "pagetide.scraping" . | trim | nindent 6 }}
{{- end }}
