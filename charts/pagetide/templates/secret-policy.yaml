{{- /*
The policy of crds/, which stays when the CRD does. It takes the release's name, so that it does not clash
with a copy from `kubectl apply -f crds/`.
*/}}
{{- if or .Values.crd.install (include "pagetide.installsPolicies" .) }}
{{ .Files.Get "files/secret-policy.yaml" | replace "pagetide-secrets" (print (include "pagetide.clusterName" .) "-secrets") }}
{{- end }}
