{{/* Takes a variable, a Secret and its key. None is optional: a pod without its database's URL would start on SQLite. */}}
{{- define "crowncount.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}

{{- define "crowncount.adminKey" -}}
{{ include "crowncount.fromSecret" (list "CROWNCOUNT_ADMIN_KEY" (.Values.adminKey.secretName | default (include "crowncount.name" .)) "admin-key") }}
{{- end }}

{{- define "crowncount.databaseEnv" -}}
{{- with .Values.database.secretName }}
{{ include "crowncount.fromSecret" (list "CROWNCOUNT_DATABASE_URL" . "url") }}
{{- end }}
{{- with .Values.database.queueSecretName }}
{{ include "crowncount.fromSecret" (list "CROWNCOUNT_QUEUE_URL" . "url") }}
{{- end }}
- {name: CROWNCOUNT_DATA_DIR, value: /data}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The variables that serving pods and workers share. Takes the root and a device. */}}
{{- define "crowncount.env" -}}
{{- $values := (first .).Values }}
{{- $derived := dict "device" (last .) "drain_s" $values.drainSeconds "shutdown_s" $values.shutdownSeconds }}
{{- $_ := set $derived "migrate_on_start" (not (include "crowncount.stateless" (first .))) }}
{{- $_ := set $derived "model" (join ":" $values.models) }}
{{- range $name := list "bucket" "endpoint" "region" }}
{{- $_ := set $derived (printf "s3_%s" $name) (get $values.s3 $name) }}
{{- end }}
{{- if not (or $values.s3.bucket (hasKey $values.settings "quota_bytes")) }}
{{- /* The other half is for results, temporary files, engines, the database and other users. */}}
{{- $_ := set $derived "quota_bytes" (div (include "crowncount.volumeBytes" (first .)) 2) }}
{{- end }}
{{- include "crowncount.databaseEnv" (first .) }}
{{- range $name, $value := mergeOverwrite (deepCopy $values.settings) $derived }}
{{- /* toJson, because Helm prints a large number as 1e+09. Kubernetes would expand $(NAME). */}}
{{- with kindIs "string" $value | ternary $value (toJson $value) }}
- {name: CROWNCOUNT_{{ upper $name }}, value: {{ replace "$" "$$" . | quote }}}
{{- end }}
{{- end }}
{{- with $values.s3.secretName }}
{{ include "crowncount.fromSecret" (list "CROWNCOUNT_S3_ACCESS_KEY_ID" . "access-key-id") }}
{{ include "crowncount.fromSecret" (list "CROWNCOUNT_S3_SECRET_ACCESS_KEY" . "secret-access-key") }}
{{- end }}
{{- end }}
