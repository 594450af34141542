{{- $kind := .Values.singleNamespace | default false | ternary "Role" "ClusterRole" }}
{{- $name := include "pagetide.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if .Values.singleNamespace }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
# The kubelet reads the Secrets. confinement.yaml restricts these permissions to the operator's own objects.
rules:
  - {apiGroups: [pagetide.io], resources: [llmservices], verbs: [get, list, watch]}
  - {apiGroups: [pagetide.io], resources: [llmservices/status, llmservices/scale], verbs: [patch]}
  - apiGroups: [apps]
    resources: [deployments, controllerrevisions]
    verbs: &manage [get, list, watch, create, patch, delete]
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps, persistentvolumeclaims, services, serviceaccounts], verbs: *manage}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: *manage}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *manage}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: *manage}
  # For the routers. Without `escalate` or `bind`, it can grant only what it holds.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if .Values.singleNamespace }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
