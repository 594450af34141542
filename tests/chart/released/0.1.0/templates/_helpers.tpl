{{- define "pagetide.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "pagetide.selector" -}}
app.kubernetes.io/name: pagetide
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "pagetide.labels" -}}
{{ include "pagetide.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
