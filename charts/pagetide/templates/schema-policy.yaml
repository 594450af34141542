{{- /* The policy of crds/ that keeps `helm rollback` from removing fields, under the release's name. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/schema-policy.yaml" | replace "pagetide-schema" (print (include "pagetide.clusterName" .) "-schema") }}
{{- end }}
