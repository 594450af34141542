{{- /* A template, because Helm never upgrades what is in a chart's crds/ directory. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/llmservices.yaml" }}
{{- end }}
