{{- /*
`helm upgrade --reuse-values` does not bring in a newer chart's defaults. So templates read a value as
`(.Values.section).key`, which allows a missing section, and a missing value means what values.yaml says.
*/}}

{{- define "pagetide.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- /* For objects that have no namespace. Releases that each watch one namespace may share a name. */}}
{{- define "pagetide.clusterName" -}}
{{ if .Values.singleNamespace }}{{ .Release.Namespace }}.{{ end }}{{ include "pagetide.name" . }}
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

{{- /* Takes the root and a map of more labels. The chart's own win. */}}
{{- define "pagetide.labelsWith" -}}
{{ merge (include "pagetide.labels" (first .) | fromYaml) (last . | default dict) | toJson }}
{{- end }}

{{- /* Takes the root and `control` or `server`. A tag may be a number, which printf would write as 2e+07. */}}
{{- define "pagetide.image" -}}
{{- $image := (first .).Values.image }}
{{- $registry := required "Set image.registry to the REGISTRY that `make images` pushed to" $image.registry }}
{{- $registry }}/pagetide-{{ last . }}:{{ $image.tag | default (first .).Chart.AppVersion | toJson | trimAll "\"" }}
{{- end }}

{{- define "pagetide.installsPolicies" -}}
{{ dig "admissionPolicies" "install" true .Values.AsMap | ternary "true" "" }}
{{- end }}

{{- /* The restricted Pod Security Standard, with a read-only root. */}}
{{- define "pagetide.securityContext" -}}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "pagetide.placement" -}}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with index $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
