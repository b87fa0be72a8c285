{{- $name := include "crowncount.name" . }}
{{- if not .Values.adminKey.secretName }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  admin-key: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "admin-key" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- $claims := dict }}
{{- if not (include "crowncount.stateless" .) }}
{{- $_ := set $claims "data" .Values.persistence }}
{{- end }}
{{- if .Values.engineCache.enabled }}
{{- $_ := set $claims "engines" .Values.engineCache }}
{{- end }}
{{- range $use, $claim := $claims }}
{{- if not $claim.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-{{ $use }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
  {{- if eq $use "data" }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  accessModes: [{{ eq $use "data" | ternary "ReadWriteOnce" "ReadWriteMany" }}]
  {{- with $claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $claim.size }}}
{{- end }}
{{- end }}
