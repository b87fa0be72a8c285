{{/* Truncated so that the name and its longest suffix fit in 63 characters. */}}
{{- define "crowncount.name" -}}
{{ ternary .Release.Name (printf "%s-crowncount" .Release.Name) (contains "crowncount" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "crowncount.release" -}}
app.kubernetes.io/name: crowncount
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "crowncount.selector" -}}
{{ include "crowncount.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "crowncount.labels" -}}
{{ include "crowncount.release" . }}
app.kubernetes.io/version: {{ .Values.image.version | default .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Non-empty if the database and the files are outside the pods. */}}
{{- define "crowncount.stateless" -}}
{{ if and .Values.s3.bucket (ne .Values.database.type "sqlite") }}true{{ end }}
{{- end }}

{{/* Non-empty if there can be more than one serving pod. */}}
{{- define "crowncount.replicated" -}}
{{ if or (gt (int .Values.replicas) 1) .Values.autoscaling.enabled }}true{{ end }}
{{- end }}

{{/* Takes an entry of `workers`. Non-empty if it has a Deployment. */}}
{{- define "crowncount.hasWorkers" -}}
{{ if or (int .replicas) (dig "autoscaling" "enabled" false .) }}true{{ end }}
{{- end }}

{{/* The labels that Prometheus gives this release's series. */}}
{{- define "crowncount.series" -}}
job="{{ include "crowncount.name" . }}",namespace="{{ .Release.Namespace }}"
{{- end }}

{{/* The size of the data volume in bytes. */}}
{{- define "crowncount.volumeBytes" -}}
{{- $units := dict "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $size := .Values.persistence.size }}
{{- mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[A-Za-z]+$" $size)) | int64 }}
{{- end }}

{{/* The path prefixes that a route or an ingress publishes, besides `/` itself. Ingress has no rule to deny /metrics. */}}
{{- define "crowncount.publicPrefixes" -}}
[/v1, /v2, /console, /docs, /static-offline-docs, /openapi.json, /healthz, /readyz]
{{- end }}

{{- define "crowncount.url" -}}
http://{{ include "crowncount.name" . }}:{{ .Values.service.port }}
{{- end }}

{{- define "crowncount.servingTarget" -}}
{{ .Values.image.target | default .Values.device }}
{{- end }}
