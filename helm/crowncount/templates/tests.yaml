{{- $pod := dict "root" . "client" true "target" (include "crowncount.servingTarget" .) }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "crowncount.name" . }}-test
  labels: {{- include "crowncount.selector" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "crowncount.pod" $pod | nindent 2 }}
  restartPolicy: Never
  containers:
    - {{ include "crowncount.container" $pod | indent 6 | trim }}
      command: [python, -c, {{ .Files.Get "files/detect_once.py" | toJson }}]
      args: [{{ include "crowncount.url" . | quote }}, {{ eq .Values.device "gpu" | ternary "tensorrt" "openvino" }}]
      env: {{- include "crowncount.adminKey" . | nindent 8 }}
{{- with .Values.loadtest }}
{{- if .enabled }}
{{- $pod := dict "root" $ "client" true "target" "loadtest" "resources" .resources }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "crowncount.name" $ }}-locust
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ add (mul 2 .seconds) 900 }}
  template:
    metadata:
      labels: {{- include "crowncount.selector" (list $ "test") | nindent 8 }}
    spec:
      {{- include "crowncount.pod" $pod | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "crowncount.container" $pod | indent 10 | trim }}
          args: [--url, {{ include "crowncount.url" $ | quote }}, --users, "{{ int .users }}", --seconds, "{{ int .seconds }}", --reports, /data/reports]
          env: {{- include "crowncount.adminKey" $ | nindent 12 }}
{{- end }}
{{- end }}
