# See docs/how-to/deploying.md. RabbitMQ and Redis are your own, named by URL in a Secret.

nameOverride: "" # in place of "resay" in names and in the label app.kubernetes.io/name
fullnameOverride: "" # the start of every resource's name
commonLabels: {} # on every resource and pod
commonAnnotations: {}

# No image is published. Build the Dockerfile, and push it to your own registry.
image:
  repository: resay
  tag: "" # by default, the chart's appVersion
  digest: "" # wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# Credentials come from Secrets that you make. Each key is named after its variable:
#   RESAY_AMQP_URL, RESAY_REDIS_URL                      workers and gateways
#   RESAY_BUCKET_URL, if it holds credentials            workers and gateways
#   OPENAI_API_KEY, ANTHROPIC_API_KEY, GEMINI_API_KEY,   workers, and gateways too if the
#   each api_key_env, each variable in a headers_env     provider has pass_through
#   RESAY_GATEWAY_KEY, each key_env                      gateways only
#   RABBITMQ_MANAGEMENT_URL                              KEDA only
secrets:
  name: resay
  # Variables that are kept elsewhere, such as OPENAI_API_KEY: {name: openai, key: token}
  elsewhere: {}
  # A Secret that only workers mount, at /etc/resay-keys, for api_key_file. A change needs no restart.
  keyFiles: ""

# The contents of resay.toml (docs/reference/settings.md), without URLs of servers or addresses to listen on.
settings:
  prefix: resay
  drain_s: 900 # the pods' grace period follows it
  # providers:
  #   local: {base_url: "http://vllm:8000/v1", api_key_env: LOCAL_KEY, models: ["llama*"]}
  # namespaces:
  #   search: {share: 3, budget_usd: 50}
  # gateway_keys:
  #   evals: {key_env: EVALS_KEY, namespaces: [evals]}

worker:
  replicas: 2
  maxUnavailable: 1 # in the disruption budget
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  envFrom: []
  serviceAccount: # for the workers alone, in place of serviceAccountName
    create: false
    annotations: {} # such as eks.amazonaws.com/role-arn
  extraContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  podSecurityContext: {} # merged over the chart's own, as is the container's
  securityContext: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  keda:
    enabled: false
    minReplicas: 1 # not 0: a gateway refuses misses while no worker runs
    maxReplicas: 10
    # http asks the management plugin, and counts requests that workers hold (unacked).
    # amqp counts only those that wait, so busy workers can look idle and be drained.
    protocol: http
    ca: {name: "", key: ca.crt} # a Secret with the broker's authority, if that is private
    requestsPerWorker: 500 # for the request queue; a provider's queue takes its concurrency
    scaleDownAfterSeconds: 300

gateway:
  enabled: true
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  extraEnv: []
  envFrom: []
  extraContainers: []
  extraVolumes: []
  extraVolumeMounts: []
  podSecurityContext: {} # merged over the chart's own, as is the container's
  securityContext: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    cpuPercent: 200 # of the request; one process can use one core
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    annotations: {} # raise the controller's timeout and body limit, and turn its buffering off

# For all pods.
serviceAccountName: ""
user: 65532 # null where the cluster assigns one
extraVolumes: [] # such as a private certificate authority
extraVolumeMounts: []

tracing:
  endpoint: "" # OTLP over HTTP, such as http://collector:4318
  sampleRatio: 1 # of the traces that begin in resay

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# The alerts select the job names that the ServiceMonitor gives: <name>-worker and <name>-gateway.
prometheusRule:
  enabled: false
  labels: {}
  without: [] # names of alerts to leave out

# A ConfigMap for Grafana's sidecar. One release's is enough: it can show them all.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  gatewayFrom: # add your ingress controller
    - podSelector: {}
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress: [] # rules for broker, Redis, providers and collector; with none, egress is not limited
