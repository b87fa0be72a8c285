{{- $name := include "crowncount.name" . }}
{{- if .Values.monitoring.enabled }}
{{- $withWorkers := printf `job=~"%s(-jobs)?",namespace="%s"` $name .Release.Namespace }}
{{- $labels := merge (include "crowncount.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "crowncount.release" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="crowncount"` (include "crowncount.series" .) | replace `job=~"crowncount(-jobs)?"` $withWorkers | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- include "crowncount.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  crowncount.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
