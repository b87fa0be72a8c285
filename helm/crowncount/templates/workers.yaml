{{- range $work, $worker := .Values.workers }}
{{- if include "crowncount.hasWorkers" $worker }}
{{- $selector := include "crowncount.selector" (list $ $work) }}
{{- $device := $worker.device | default $.Values.device }}
{{- $pod := dict "root" $ "device" $device "target" (eq $work "training" | ternary "train" $device) "resources" $worker.resources }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "crowncount.name" $ }}-{{ $work }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
spec:
  {{- if $.Values.maintenance }}
  replicas: 0
  {{- else if not (dig "autoscaling" "enabled" false $worker) }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # Tasks wait in the queue during an update, so no spare GPU is needed.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "crowncount.pod" $pod | nindent 6 }}
      serviceAccountName: {{ include "crowncount.name" $ }}
      containers:
        - {{ include "crowncount.container" $pod | indent 10 | trim }}
          args: [worker, --work, {{ $work }}]
          env:
            {{- include "crowncount.env" (list $ $device) | trim | nindent 12 }}
            - {name: CROWNCOUNT_HOST, value: 0.0.0.0}
            - {name: CROWNCOUNT_WORKER_METRICS_PORT, value: "8000"}
          ports:
            - {name: http, containerPort: 8000}
---
# The ServiceMonitor finds the workers' /metrics through this Service, whose name becomes their `job` label.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "crowncount.name" $ }}-{{ $work }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
{{- end }}
