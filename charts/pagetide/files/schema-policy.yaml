# Generated from operator/pagetide_operator/codegen/schema_policy.py by `make crds`.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pagetide-schema
  labels:
    app.kubernetes.io/name: pagetide
  annotations:
    helm.sh/resource-policy: keep
spec:
  matchConstraints:
    resourceRules:
    - apiGroups:
      - apiextensions.k8s.io
      apiVersions:
      - v1
      resources:
      - customresourcedefinitions
      resourceNames:
      - llmservices.pagetide.io
      operations:
      - UPDATE
  variables:
  - name: oldSchema
    expression: dyn(oldObject).spec.versions[0].schema.openAPIV3Schema.properties.spec
  - name: newSchema
    expression: dyn(object).spec.versions[0].schema.openAPIV3Schema.properties.spec
  validations:
  - expression: '[variables.oldSchema.?items.orValue(variables.oldSchema).?properties.orValue({})].all(old7, [variables.newSchema.?items.orValue(variables.newSchema).?properties.orValue({})].all(new7,
      old7.all(name7, name7 in new7 && [old7[name7].?items.orValue(old7[name7]).?properties.orValue({})].all(old6,
      [new7[name7].?items.orValue(new7[name7]).?properties.orValue({})].all(new6, old6.all(name6, name6 in new6
      && [old6[name6].?items.orValue(old6[name6]).?properties.orValue({})].all(old5, [new6[name6].?items.orValue(new6[name6]).?properties.orValue({})].all(new5,
      old5.all(name5, name5 in new5 && [old5[name5].?items.orValue(old5[name5]).?properties.orValue({})].all(old4,
      [new5[name5].?items.orValue(new5[name5]).?properties.orValue({})].all(new4, old4.all(name4, name4 in new4
      && [old4[name4].?items.orValue(old4[name4]).?properties.orValue({})].all(old3, [new4[name4].?items.orValue(new4[name4]).?properties.orValue({})].all(new3,
      old3.all(name3, name3 in new3 && [old3[name3].?items.orValue(old3[name3]).?properties.orValue({})].all(old2,
      [new3[name3].?items.orValue(new3[name3]).?properties.orValue({})].all(new2, old2.all(name2, name2 in new2
      && [old2[name2].?items.orValue(old2[name2]).?properties.orValue({})].all(old1, [new2[name2].?items.orValue(new2[name2]).?properties.orValue({})].all(new1,
      old1.all(name1, name1 in new1 && true)))))))))))))))))))))'
    message: this CRD lacks spec fields of the installed one, whose values would be deleted from every LLMService.
      To allow that, delete the ValidatingAdmissionPolicyBinding pagetide-schema
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pagetide-schema
  labels:
    app.kubernetes.io/name: pagetide
  annotations:
    helm.sh/resource-policy: keep
spec:
  policyName: pagetide-schema
  validationActions:
  - Deny
