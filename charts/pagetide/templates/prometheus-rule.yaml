{{- if (.Values.prometheusRule).enabled }}
{{- $values := .Values.prometheusRule }}
{{- /* Where each namespace has its own operator, another's must not hide that this one is down. */}}
{{- $own := printf "component=\"operator\", namespace=%q" .Release.Namespace }}
{{- $group := (.Files.Get "files/alerts.yaml" | replace "component=\"operator\"" $own | fromYaml).groups | first }}
{{- $unknown := $values.disabled | default list }}
{{- $rules := list }}
{{- range $group.rules }}
  {{- if has .alert $unknown }}
    {{- $unknown = without $unknown .alert }}
  {{- else }}
    {{- if $values.runbookUrl }}
      {{- $_ := set .annotations "runbook_url" (print $values.runbookUrl "#" (lower .alert)) }}
    {{- end }}
    {{- $rules = append $rules . }}
  {{- end }}
{{- end }}
{{- with $unknown }}
  {{- fail (print "prometheusRule.disabled: no alert is named " (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "pagetide.labelsWith" (list . $values.labels) }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
