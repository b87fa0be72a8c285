{{- $name := include "crowncount.name" . }}
{{- $selector := include "crowncount.selector" (list . "serving") }}
{{- $pod := dict "root" . "device" .Values.device "target" (include "crowncount.servingTarget" .) "resources" .Values.resources }}
{{- $runsJobs := not (include "crowncount.hasWorkers" .Values.workers.jobs) }}
{{- $runsTraining := not (include "crowncount.hasWorkers" .Values.workers.training) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
spec:
  {{- if .Values.maintenance }}
  replicas: {{ include "crowncount.stateless" . | empty | ternary 1 0 }}
  {{- else if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if include "crowncount.replicated" . }}
    type: RollingUpdate
    rollingUpdate:
      # A surge pod on a cluster with no spare GPU would stay pending, and block the update.
      maxSurge: {{ dig "maxSurge" (eq .Values.device "gpu" | ternary 0 1) .Values.rollingUpdate }}
      maxUnavailable: {{ dig "maxUnavailable" (eq .Values.device "gpu" | ternary 1 0) .Values.rollingUpdate }}
    {{- else }}
    # A second pod would wait indefinitely for the first one's GPU and volume.
    type: Recreate
    {{- end }}
  progressDeadlineSeconds: {{ add .Values.startSeconds 600 }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "crowncount.pod" $pod | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds .Values.shutdownSeconds 20 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - {{ include "crowncount.container" $pod | indent 10 | trim }}
          env:
            {{- include "crowncount.env" (list . .Values.device) | trim | nindent 12 }}
            {{- include "crowncount.adminKey" . | nindent 12 }}
            - {name: CROWNCOUNT_HOST, value: 0.0.0.0}
            - {name: CROWNCOUNT_PORT, value: "8000"}
            - {name: CROWNCOUNT_WORK, value: {{ $runsJobs | ternary ($runsTraining | ternary "all" "jobs") ($runsTraining | ternary "training" "none") }}}
            {{- with .Values.trustedProxies }}
            - {name: FORWARDED_ALLOW_IPS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.tracing.endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
            - {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $.Values.tracing.sampleRatio }}}
            {{- end }}
          {{- if .Values.maintenance }}
          command: [tini, --, sleep, infinity]
          {{- else }}
          args: [serve]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # The service restarts a failed engine itself, so the probe allows two minutes.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if include "crowncount.replicated" . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
