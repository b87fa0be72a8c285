{{- $name := include "crowncount.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "crowncount.selector" (list . "serving") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- $prefixes := include "crowncount.publicPrefixes" . | fromYamlArray }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: [{{ quote .host }}]
  rules:
    {{- /* One match in each rule: before Gateway API 1.2, a rule may have only eight. */}}
    {{- range $path := prepend $prefixes "/" }}
    - matches: [{path: {type: {{ eq $path "/" | ternary "Exact" "PathPrefix" }}, value: {{ $path }}}}]
      backendRefs: [{name: {{ $name }}, port: {{ $.Values.service.port }}}]
      {{- with $.Values.httpRoute.timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $path := prepend $prefixes "/" }}
          - path: {{ $path }}
            {{- /* ingress-nginx rejects a dot in a path of any other type. */}}
            pathType: {{ contains "." $path | ternary "ImplementationSpecific" (eq $path "/" | ternary "Exact" "Prefix") }}
            backend: {service: {name: {{ $name }}, port: {name: http}}}
          {{- end }}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $releasePods := dict "podSelector" (dict "matchLabels" (include "crowncount.release" $ | fromYaml)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "crowncount.labels" $ | nindent 4 }}
spec:
  podSelector: {{ toJson $releasePods.podSelector }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
      from:
        - {{ toJson $releasePods }}
        {{- range .from | default (list (dict "podSelector" dict)) }}
        - {{ toJson . }}
        {{- end }}
        {{- if $.Values.monitoring.enabled }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Values.monitoring.namespace }}}}
        {{- end }}
  {{- with .egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: [{{ toJson $releasePods }}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
