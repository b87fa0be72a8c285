{{- /* Rejects the combinations of values for which the schema cannot give a useful message. */}}
{{- $workers := or (include "crowncount.hasWorkers" .Values.workers.jobs) (include "crowncount.hasWorkers" .Values.workers.training) }}
{{- if and (or (include "crowncount.replicated" .) $workers) (not (include "crowncount.stateless" .)) }}
{{- fail "Several replicas, autoscaling or workers would split the state: each pod would have accounts, jobs or files of its own. Set s3.bucket, and database.type to postgresql or mysql." }}
{{- end }}
{{- if eq (eq .Values.database.type "sqlite") (not (empty .Values.database.secretName)) }}
{{- fail "database.secretName is needed for database.type postgresql or mysql, and not allowed for sqlite." }}
{{- end }}
{{- if and (or .Values.s3.endpoint .Values.s3.secretName) (not .Values.s3.bucket) }}
{{- fail "s3.bucket is empty, so the other s3 values would be ignored." }}
{{- end }}
{{- range $name := list "host" "port" "data_dir" "device" "model" "work" "admin_key" "database_url" "queue_url" "migrate_on_start" "worker_metrics_port" "drain_s" "shutdown_s" "s3_bucket" "s3_endpoint" "s3_region" "s3_access_key_id" "s3_secret_access_key" }}
{{- if hasKey $.Values.settings $name }}
{{- fail (printf "settings.%s is set by the chart, from values of its own. See values.yaml." $name) }}
{{- end }}
{{- end }}
{{- range .Values.extraEnv }}
{{- if hasPrefix "CROWNCOUNT_" (upper .name) }}
{{- fail (printf "extraEnv may not set %s: use settings." .name) }}
{{- end }}
{{- end }}
{{- if and (eq .Values.device "gpu") (eq .Values.image.target "cpu") }}
{{- fail "image.target cpu cannot run on device gpu." }}
{{- end }}
{{- if and (not .Values.s3.bucket) (gt (int64 .Values.settings.quota_bytes) (include "crowncount.volumeBytes" . | int64)) }}
{{- fail (printf "settings.quota_bytes exceeds persistence.size (%s), so one user could fill the volume. Lower the quota or raise the size." .Values.persistence.size) }}
{{- end }}
{{- range $kind, $route := pick .Values "ingress" "httpRoute" }}
{{- if and $route.enabled (not (and $route.host $.Values.trustedProxies)) }}
{{- fail (printf "%s needs %s.host, and trustedProxies with the network of the proxy's pods. Without that, all users would share one address, in the logs and in the limit on failed sign-ins." $kind $kind) }}
{{- end }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
{{- fail "httpRoute needs httpRoute.parentRefs, which names the Gateway." }}
{{- end }}
{{- $exposed := or .Values.ingress.enabled .Values.httpRoute.enabled (ne .Values.service.type "ClusterIP") }}
{{- if and $exposed .Values.networkPolicy.enabled (not .Values.networkPolicy.from) }}
{{- fail "The network policy admits only this namespace, so it would block the proxy or load balancer. Add that to networkPolicy.from, as in [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: gateways}}}] or [{ipBlock: {cidr: 10.0.0.0/8}}]." }}
{{- end }}
{{- with .Values.workers.jobs.autoscaling }}
{{- if and .enabled (or (not $.Values.autoscaling.prometheusUrl) (gt (int .minReplicas) (int .maxReplicas))) }}
{{- fail "workers.jobs.autoscaling needs autoscaling.prometheusUrl, and minReplicas no greater than maxReplicas." }}
{{- end }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if and .enabled (or (not .prometheusUrl) (gt (int .minReplicas) (int .maxReplicas))) }}
{{- fail "Autoscaling needs autoscaling.prometheusUrl, and minReplicas no greater than maxReplicas." }}
{{- end }}
{{- if and (include "crowncount.replicated" $) (ge (int $.Values.rollingUpdate.maxUnavailable) (int (ternary .minReplicas $.Values.replicas .enabled))) }}
{{- fail "rollingUpdate.maxUnavailable would let every replica stop at once." }}
{{- end }}
{{- end }}
