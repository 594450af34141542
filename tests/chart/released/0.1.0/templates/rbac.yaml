apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pagetide.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "pagetide.name" . }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
# The kubelet reads the Secrets. ownership-policy.yaml confines these rights to the operator's own objects.
rules:
  - {apiGroups: [pagetide.io], resources: [llmservices], verbs: [get, list, watch]}
  - {apiGroups: [pagetide.io], resources: [llmservices/status], verbs: [patch]}
  # It deletes only a router that is switched off. The garbage collector does the rest.
  - {apiGroups: [apps], resources: [deployments], verbs: &manage [get, list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch]}
  - {apiGroups: [""], resources: [services, serviceaccounts], verbs: *manage}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *manage}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: *manage}
  # For the routers. Without `escalate` or `bind`, it can grant only what it holds.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "pagetide.name" . }}
  labels: {{- include "pagetide.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "pagetide.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "pagetide.name" . }}, namespace: {{ .Release.Namespace | quote }}}
