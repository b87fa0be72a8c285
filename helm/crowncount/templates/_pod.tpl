{{/* The fields common to all pods. Takes `root`, `device` for a pod that runs models, and `client` for one that only calls the service. */}}
{{- define "crowncount.pod" -}}
{{- $values := .root.Values }}
{{- $gpu := eq (.device | default "") "gpu" | ternary $values.gpu dict -}}
# Kubernetes would otherwise set CROWNCOUNT_PORT to the Service's address.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $gpu.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- with merge dict ($gpu.nodeSelector | default dict) $values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with concat ($gpu.tolerations | default list) $values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $values.affinity }}
affinity: {{ toJson . }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory | quote }}}}
  {{- if and .device (not (include "crowncount.stateless" .root)) }}
  - name: data
    persistentVolumeClaim: {claimName: {{ $values.persistence.existingClaim | default (printf "%s-data" (include "crowncount.name" .root)) | quote }}}
  {{- else }}
  - {name: data, emptyDir: {}}
  {{- end }}
  {{- if and .device $values.engineCache.enabled }}
  - name: engines
    persistentVolumeClaim: {claimName: {{ $values.engineCache.existingClaim | default (printf "%s-engines" (include "crowncount.name" .root)) | quote }}}
  {{- end }}
  {{- with and (not .client) $values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The fields common to all containers. Takes the same arguments, with `target` and `resources`. */}}
{{- define "crowncount.container" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy (.resources | default (dict "requests" (dict "cpu" "100m" "memory" "256Mi") "limits" (dict "memory" "1Gi"))) }}
{{- if eq (.device | default "") "gpu" }}
{{- $resources = merge $resources (dict "limits" (dict $values.gpu.resource $values.gpu.count)) }}
{{- end -}}
name: crowncount
image: {{ printf "%s:%s-%s" $values.image.repository ($values.image.version | default .root.Chart.AppVersion) .target | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: data, mountPath: /data}
  {{- if and .device $values.engineCache.enabled }}
  - {name: engines, mountPath: /data/engines}
  {{- end }}
  {{- with and (not .client) $values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
