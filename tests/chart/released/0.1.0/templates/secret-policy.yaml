# Whoever writes a spec can send its token anywhere, through HF_ENDPOINT, and chooses what runs beside its API
# key. So they must be able to read both.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "pagetide.name" . }}-secrets
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [pagetide.io], apiVersions: ["*"], resources: [llmservices], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: changes-the-spec
      expression: oldObject == null || object.spec != oldObject.spec
  validations:
    - expression: >-
        !has(object.spec.model.tokenSecretRef) ||
        authorizer.group('').resource('secrets').namespace(request.namespace)
        .name(object.spec.model.tokenSecretRef.name).check('get').allowed()
      message: spec.model.tokenSecretRef names a Secret that you may not read
      reason: Forbidden
    - expression: >-
        !has(object.spec.apiKeySecretRef) ||
        authorizer.group('').resource('secrets').namespace(request.namespace)
        .name(object.spec.apiKeySecretRef.name).check('get').allowed()
      message: spec.apiKeySecretRef names a Secret that you may not read
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "pagetide.name" . }}-secrets
  labels: {{- include "pagetide.labels" . | nindent 4 }}
spec:
  policyName: {{ include "pagetide.name" . }}-secrets
  validationActions: [Deny]
