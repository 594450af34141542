# Generated from operator/pagetide_operator/codegen/secret_policy.py by `make crds`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pagetide-secrets
  labels:
    app.kubernetes.io/name: pagetide
  annotations:
    helm.sh/resource-policy: keep
spec:
  matchConstraints:
    resourceRules:
    - apiGroups:
      - pagetide.io
      apiVersions:
      - '*'
      resources:
      - llmservices
      operations:
      - CREATE
      - UPDATE
  matchConditions:
  - name: changes-the-spec
    expression: oldObject == null || object.spec != oldObject.spec
  validations:
  - expression: '!has(object.spec.model.tokenSecretRef) || authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(object.spec.model.tokenSecretRef.name).check(''get'').allowed()'
    message: spec.model.tokenSecretRef names a Secret that you may not read
    reason: Forbidden
  - expression: '!has(object.spec.apiKeySecretRef) || authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(object.spec.apiKeySecretRef.name).check(''get'').allowed()'
    message: spec.apiKeySecretRef names a Secret that you may not read
    reason: Forbidden
  - expression: size(variables.unread12) == 0 || size(variables.unread12) != size(variables.unread11)
    message: spec.env or spec.imagePullSecrets names a Secret that you may not read
    reason: Forbidden
  - expression: size(variables.unread12) == 0 || size(variables.unread12) == size(variables.unread11)
    message: spec.env and spec.imagePullSecrets name over 12 Secrets, which requires permission to read every Secret
      in the namespace
    reason: Forbidden
  - expression: '!object.spec.?cache.claimName.hasValue() || authorizer.group('''').resource(''pods'').namespace(request.namespace).check(''create'').allowed()
      || authorizer.group('''').resource(''persistentvolumeclaims'').namespace(request.namespace).name(object.spec.cache.claimName).check(''use'').allowed()'
    message: spec.cache.claimName requires permission to create pods, or the verb `use` on that PersistentVolumeClaim
    reason: Forbidden
  - expression: '!object.spec.?model.volume.claimName.hasValue() || authorizer.group('''').resource(''pods'').namespace(request.namespace).check(''create'').allowed()
      || authorizer.group('''').resource(''persistentvolumeclaims'').namespace(request.namespace).name(object.spec.model.volume.claimName).check(''use'').allowed()'
    message: spec.model.volume.claimName requires permission to create pods, or the verb `use` on that PersistentVolumeClaim
    reason: Forbidden
  - expression: size(variables.privileged) == 0 || authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
    messageExpression: '''setting '' + variables.privileged[0] + '' requires permission to create pods'''
    reason: Forbidden
  - expression: object.spec.?service.type.orValue('ClusterIP') == 'ClusterIP' && size(object.spec.?service.annotations.orValue({}))
      == 0 || authorizer.group('').resource('services').namespace(request.namespace).check('create').allowed()
    message: spec.service.type and spec.service.annotations require permission to create Services
    reason: Forbidden
  variables:
  - name: listed
    expression: object.spec.?env.orValue([]).map(each, each.?valueFrom.secretKeyRef.hasValue(), each.valueFrom.secretKeyRef.name)
      + object.spec.?imagePullSecrets.orValue([]).map(each, each.name)
  - name: unread0
    expression: 'size(variables.listed) == 0 || authorizer.group('''').resource(''secrets'').namespace(request.namespace).check(''get'').allowed()
      ? [] : variables.listed'
  - name: podKeys
    expression: object.spec.?labels.orValue({}).map(key, key) + object.spec.?annotations.orValue({}).map(key, key)
  - name: privileged
    expression: variables.podKeys.filter(key, !key.contains('/') || !(key.split('/')[0] in ['app.kubernetes.io',
      'cluster-autoscaler.kubernetes.io', 'karpenter.sh', 'prometheus.io'])) + object.spec.?env.orValue([]).map(each,
      each.name.startsWith('NVIDIA_'), each.name)
  - name: unread1
    expression: 'size(variables.unread0) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread0[0]).check(''get'').allowed()
      ? variables.unread0.filter(name, name != variables.unread0[0]) : variables.unread0'
  - name: unread2
    expression: 'size(variables.unread1) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread1[0]).check(''get'').allowed()
      ? variables.unread1.filter(name, name != variables.unread1[0]) : variables.unread1'
  - name: unread3
    expression: 'size(variables.unread2) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread2[0]).check(''get'').allowed()
      ? variables.unread2.filter(name, name != variables.unread2[0]) : variables.unread2'
  - name: unread4
    expression: 'size(variables.unread3) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread3[0]).check(''get'').allowed()
      ? variables.unread3.filter(name, name != variables.unread3[0]) : variables.unread3'
  - name: unread5
    expression: 'size(variables.unread4) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread4[0]).check(''get'').allowed()
      ? variables.unread4.filter(name, name != variables.unread4[0]) : variables.unread4'
  - name: unread6
    expression: 'size(variables.unread5) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread5[0]).check(''get'').allowed()
      ? variables.unread5.filter(name, name != variables.unread5[0]) : variables.unread5'
  - name: unread7
    expression: 'size(variables.unread6) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread6[0]).check(''get'').allowed()
      ? variables.unread6.filter(name, name != variables.unread6[0]) : variables.unread6'
  - name: unread8
    expression: 'size(variables.unread7) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread7[0]).check(''get'').allowed()
      ? variables.unread7.filter(name, name != variables.unread7[0]) : variables.unread7'
  - name: unread9
    expression: 'size(variables.unread8) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread8[0]).check(''get'').allowed()
      ? variables.unread8.filter(name, name != variables.unread8[0]) : variables.unread8'
  - name: unread10
    expression: 'size(variables.unread9) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread9[0]).check(''get'').allowed()
      ? variables.unread9.filter(name, name != variables.unread9[0]) : variables.unread9'
  - name: unread11
    expression: 'size(variables.unread10) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread10[0]).check(''get'').allowed()
      ? variables.unread10.filter(name, name != variables.unread10[0]) : variables.unread10'
  - name: unread12
    expression: 'size(variables.unread11) > 0 && authorizer.group('''').resource(''secrets'').namespace(request.namespace).name(variables.unread11[0]).check(''get'').allowed()
      ? variables.unread11.filter(name, name != variables.unread11[0]) : variables.unread11'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pagetide-secrets
  labels:
    app.kubernetes.io/name: pagetide
  annotations:
    helm.sh/resource-policy: keep
spec:
  policyName: pagetide-secrets
  validationActions:
  - Deny
