{{- /*
`helm test`. A service with no replicas needs no GPU or weights, yet its router responds only if the operator
runs, has its permissions, and names an image that can be pulled.
*/}}
{{- $name := print "helm-test-" (.Release.Name | replace "." "-") | trunc 50 | trimAll "-" }}
apiVersion: pagetide.io/v1alpha1
kind: LLMService
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  model: {name: helm-test}
  gpus: 0
  replicas: 0
  autoscaling: {enabled: false}
  router: {replicas: 1}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "pagetide.placement" . | indent 2 }}
  containers:
    - name: test
      image: {{ include "pagetide.image" (list . "control") | quote }}
      command:
        - python
        - -c
        - |
          import sys, time, urllib.request

          deadline = time.monotonic() + 180
          while True:
              try:
                  sys.exit(b"helm-test" not in urllib.request.urlopen(sys.argv[1], timeout=2).read())
              except OSError as error:
                  if time.monotonic() > deadline:
                      sys.exit(f"No router answered ({error}). See: kubectl describe llmservice {{ $name }}")
                  time.sleep(1)
        # The bare name is also this pod's own.
        - http://{{ $name }}.{{ .Release.Namespace }}.svc:8000/v1/models
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 64Mi}
      securityContext: {{- include "pagetide.securityContext" . | nindent 8 }}
