{{- /* A pod with a data volume migrates at startup instead, since no Job can mount that volume. */}}
{{- if and (include "crowncount.stateless" .) (not .Values.maintenance) }}
{{- $pod := dict "root" . "target" (include "crowncount.servingTarget" .) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "crowncount.name" . }}-migrate
  labels: {{- include "crowncount.labels" . | nindent 4 }}
  annotations:
    # If it fails, the upgrade stops before any pod is replaced.
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "crowncount.selector" (list . "migration") | nindent 8 }}
    spec:
      {{- include "crowncount.pod" $pod | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "crowncount.container" $pod | indent 10 | trim }}
          args: [migrate]
          env: {{- include "crowncount.databaseEnv" . | trim | nindent 12 }}
{{- end }}
