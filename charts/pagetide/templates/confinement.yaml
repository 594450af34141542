{{- /* RBAC can only grant a verb on every object of a kind. These policies restrict the operator's permissions. */}}

{{- define "pagetide.confinement.ownership" }}
matchConstraints:
  resourceRules:
    - apiGroups: ["", apps, networking.k8s.io, policy, rbac.authorization.k8s.io]
      apiVersions: ["*"]
      resources: [configmaps, controllerrevisions, deployments, networkpolicies, persistentvolumeclaims,
        poddisruptionbudgets, rolebindings, roles, serviceaccounts, services]
      operations: [UPDATE, DELETE]
validations:
  - expression: >-
      has(oldObject.metadata.ownerReferences) && oldObject.metadata.ownerReferences.exists(
      owner, owner.kind == 'LLMService' && owner.apiVersion.startsWith('pagetide.io/'))
    message: the operator may change only what an LLMService owns
    reason: Forbidden
{{- end }}

{{- /* A Scale has no owners or labels, but it does have its Deployment's selector. */}}
{{- define "pagetide.confinement.scale" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [apps], apiVersions: ["*"], resources: [deployments/scale], operations: [UPDATE]}
validations:
  - expression: oldObject.status.selector.matches('(^|,)pagetide[.]io/service=')
    message: the operator may scale only what an LLMService owns
    reason: Forbidden
{{- end }}

{{- /* Unconfined, permission to patch pods would let it run any image with any pod's Secrets. */}}
{{- define "pagetide.confinement.pods" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: ["*"], resources: [pods], operations: [UPDATE]}
variables:
  - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  - {name: allowed, expression: "['controller.kubernetes.io/pod-deletion-cost', 'pagetide.io/commits']"}
validations:
  - expression: oldObject.metadata.?labels['pagetide.io/service'].hasValue()
    message: the operator may change only the pods of an LLMService
    reason: Forbidden
  - expression: >-
      object.spec == oldObject.spec &&
      object.metadata.?labels == oldObject.metadata.?labels &&
      object.metadata.?finalizers == oldObject.metadata.?finalizers &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      [variables.before, variables.after].all(annotations, annotations.all(key,
      key in variables.allowed || variables.before[?key] == variables.after[?key]))
    message: the operator may change only a pod's deletion cost and commits
    reason: Forbidden
{{- end }}

{{- if include "pagetide.installsPolicies" . }}
{{- range $policy := list "ownership" "scale" "pods" }}
{{- $name := printf "%s-%s" (include "pagetide.clusterName" $) $policy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "pagetide.labels" $ | nindent 4 }}
spec:
  matchConditions:
    - name: by-the-operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:{{ include "pagetide.name" $ }}'
  {{- include (print "pagetide.confinement." $policy) $ | indent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "pagetide.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
