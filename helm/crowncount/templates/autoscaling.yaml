{{- $series := include "crowncount.series" . }}
{{- if and .Values.autoscaling.enabled (not .Values.maintenance) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "crowncount.name" . }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "crowncount.name" . }}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Near saturation the wait grows far faster than the load, so its ratio to the target would overshoot.
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ quote .Values.autoscaling.prometheusUrl }}
        threshold: {{ quote .Values.autoscaling.queueWaitSeconds }}
        # An idle service gives 0. No series at all is an error, which holds the replicas as they are.
        ignoreNullValues: "false"
        query: >-
          sum(rate(crowncount_queue_wait_seconds_sum{ {{- $series -}} }[2m]))
          / clamp_min(sum(rate(crowncount_queue_wait_seconds_count{ {{- $series -}} }[2m])), 0.001)
{{- end }}
{{- with .Values.workers.jobs.autoscaling }}
{{- if and .enabled (not $.Values.maintenance) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "crowncount.name" $ }}-jobs
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "crowncount.name" $ }}-jobs
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 15
  cooldownPeriod: {{ .idleSeconds }}
  # Every serving pod reads these gauges from the database, hence max(). The larger replica count of the two applies.
  triggers:
    - type: prometheus
      name: backlog
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        threshold: {{ int .backlogMegapixels | quote }}
        ignoreNullValues: "false"
        query: max(crowncount_job_backlog_megapixels{ {{- $series -}} })
    # Keeps one worker for a task that adds nothing to the backlog, such as a classification.
    - type: prometheus
      name: unfinished
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        threshold: "1"
        ignoreNullValues: "false"
        query: clamp_max(max(crowncount_unfinished_tasks{ {{- $series -}} ,kind=~"job|classification"}), 1)
{{- end }}
{{- end }}
