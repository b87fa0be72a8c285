# Values that enable every part of the chart.
replicas: 2
database: {type: postgresql, secretName: database}
s3: {bucket: surveys, endpoint: "http://objects:9000", region: local, secretName: bucket}
engineCache: {enabled: true}
workers:
  jobs: {autoscaling: {enabled: true}}
  training: {replicas: 1}
autoscaling: {enabled: true, prometheusUrl: "http://prometheus:9090"}
trustedProxies: [192.0.2.0/24]
ingress: {enabled: true, className: nginx, host: trees.example.org, tlsSecretName: trees-tls}
httpRoute: {enabled: true, host: trees.example.org, parentRefs: [{name: public, namespace: ingress}]}
networkPolicy:
  from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}}]
  egress: [{ports: [{port: 5432}, {port: 9000}]}]
monitoring: {enabled: true, dashboard: true, labels: {release: prometheus}}
tracing: {endpoint: "http://collector:4318"}
loadtest: {enabled: true}
settings: {max_body_bytes: 1000000000, history: false}
image: {pullSecrets: [registry]}
gpu: {nodeSelector: {pool: gpu}}
