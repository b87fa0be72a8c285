# The defaults give one replica on one GPU, with all its state on one volume. docs/guide/deployment.md has more.

image:
  # Pods run REPOSITORY:VERSION-TARGET, where TARGET is one of the Dockerfile's.
  repository: crowncount
  version: ""  # the chart's appVersion
  target: ""  # of the serving pods: as `device`, or `train` to let them train too
  pullPolicy: IfNotPresent
  pullSecrets: []

device: gpu  # or cpu
gpu:
  resource: nvidia.com/gpu
  count: 1
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# More than one replica, autoscaling and workers all need `database` and `s3`.
replicas: 1
# Default on a GPU: {maxSurge: 0, maxUnavailable: 1}, which needs no spare GPU. On a CPU: {maxSurge: 1, maxUnavailable: 0}.
rollingUpdate: {}
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 12Gi}
sharedMemory: 1Gi  # the size of /dev/shm; the part in use counts towards the memory limit

startSeconds: 1800  # for a first start, which builds an engine for each model
drainSeconds: 10  # after SIGTERM, new requests are still accepted while load balancers remove the pod
shutdownSeconds: 60  # and then accepted requests have this long to finish
maintenance: false  # stops the service, and leaves a pod on its volume for backup or restore

# Any other CROWNCOUNT_* setting, in lower case without the prefix: {deadline_s: 5}
settings: {}
models: []  # paths of ONNX files in extraVolumes; the first is the default
trustedProxies: []  # addresses or networks whose X-Forwarded-For and X-Forwarded-Proto are trusted

adminKey:
  secretName: ""  # with the key `admin-key`. Default: one is generated at the first install, and retained
database:
  type: sqlite  # or postgresql, or mysql
  secretName: ""  # with the key `url`
  queueSecretName: ""  # with the key `url`: beside mysql, a PostgreSQL queue that lets workers share one mosaic
s3:
  bucket: ""
  endpoint: ""
  region: ""
  secretName: ""  # with the keys `access-key-id` and `secret-access-key`. Default: the service account's role

# The volume for the engines, the SQLite database and the files that are not in a bucket. `helm uninstall` retains it.
persistence:
  size: 100Gi  # also of an existingClaim: without a bucket, each user's default quota is half of this
  storageClass: ""
  existingClaim: ""
# With a database server and a bucket, each new pod builds its own engines unless they share this ReadWriteMany volume.
engineCache:
  enabled: false
  size: 5Gi
  storageClass: ""
  existingClaim: ""

# The serving pods stop running a kind of task once it has workers.
workers:
  jobs:
    replicas: 0
    device: ""  # as `device`
    resources:
      requests: {cpu: "2", memory: 4Gi}
      limits: {memory: 8Gi}
    autoscaling:  # with KEDA and autoscaling.prometheusUrl. It replaces `replicas`
      enabled: false
      minReplicas: 0
      maxReplicas: 8
      backlogMegapixels: 10000  # the unprocessed imagery that justifies each worker
      idleSeconds: 600  # with no unfinished job for this long, the last worker is removed
  training:
    replicas: 0
    device: ""
    resources:
      requests: {cpu: "4", memory: 8Gi}
      limits: {memory: 16Gi}

autoscaling:  # of the serving pods, with KEDA
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  queueWaitSeconds: 0.25  # the target for the mean queue wait
  prometheusUrl: ""

service:
  type: ClusterIP
  port: 80
  annotations: {}
# httpRoute and ingress publish the API and the console, but not /metrics. Both need trustedProxies and networkPolicy.from.
httpRoute:  # for the Gateway API
  enabled: false
  parentRefs: []  # the Gateways to attach to: [{name: public, namespace: gateways, sectionName: https}]
  host: ""
  # For a whole request. 0s disables it, since an upload can take hours. "" omits it, for a Gateway that has no timeouts.
  timeout: 0s
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations:  # a mosaic must stream through, and the service applies its own limits
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "900"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "900"
networkPolicy:
  enabled: true
  from: []  # peers that may reach the HTTP port, besides this release's pods. Default: the pods of this namespace
  egress: []  # rules for what pods may reach, besides DNS and each other. Default: anything

monitoring:
  enabled: false  # a ServiceMonitor and a PrometheusRule, for the Prometheus Operator
  labels: {}  # by which your Prometheus selects them
  namespace: monitoring  # of Prometheus, which the network policy admits
  dashboard: false  # a ConfigMap for Grafana's sidecar
tracing:
  endpoint: ""  # OTLP over HTTP, such as http://collector:4318
  sampleRatio: 0.05  # of the requests that carry no sampling decision

loadtest:  # a Locust job, run by `helm test`
  enabled: false
  users: 100
  seconds: 60
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}

serviceAccount:
  annotations: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
