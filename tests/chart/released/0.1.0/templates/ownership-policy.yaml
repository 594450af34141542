# RBAC can only grant a verb on every object of a kind. This narrows the operator's to what an LLMService owns.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "pagetide.name" . }}-ownership
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", apps, policy, rbac.authorization.k8s.io]
        apiVersions: ["*"]
        resources: [deployments, poddisruptionbudgets, rolebindings, roles, serviceaccounts, services]
        operations: [UPDATE, DELETE]
  matchConditions:
    - name: by-the-operator
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "pagetide.name" . }}'
  validations:
    - expression: >-
        has(oldObject.metadata.ownerReferences) && oldObject.metadata.ownerReferences.exists(
        owner, owner.kind == 'LLMService' && owner.apiVersion.startsWith('pagetide.io/'))
      message: the operator may change only what an LLMService owns
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "pagetide.name" . }}-ownership
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  policyName: {{ include "pagetide.name" . }}-ownership
  validationActions: [Deny]
