{{- /* Kubernetes adds these to its own view, edit and admin roles, which already cover Deployments. */}}
{{- if not .Values.singleNamespace }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-llmservices-{{ $role }}
  labels: {{ include "pagetide.labelsWith" (list $ (dict (print "rbac.authorization.k8s.io/aggregate-to-" $role) "true")) }}
rules:
  - {apiGroups: [pagetide.io], resources: [llmservices, llmservices/scale], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
