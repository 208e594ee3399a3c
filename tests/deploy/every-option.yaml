# Values that turn on every option of the chart.
image:
  repository: registry.example/resay
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullSecrets: [registry]
secrets:
  keyFiles: provider-keys
  elsewhere:
    LOCAL_KEY: {name: vllm, key: token}
settings:
  prefix: team
  strict_routing: true
  cancel_on_hang_up: false
  drain_s: 45.5
  max_request_bytes: 100000000
  providers:
    openai:
      concurrency: 100
      tokens_per_minute: 2000000
      endpoints:
        - {api_key_file: /etc/resay-keys/two, headers: {X-Region: west}, concurrency: 50}
        - {name: spare, api_key_env: SPARE_KEY}
      fallbacks: [{provider: local.gpu, model: llama3, for_models: ["gpt-*"]}]
    local.gpu:
      base_url: http://vllm:8000/v1
      api_key_env: LOCAL_KEY
      account: 'R&D "east" é'
      models: ["llama*"]
      concurrency: 8
      stream_usage: false
      auth_header: api-key
      headers: {X-Title: evals}
      headers_env: {X-Token: LOCAL_TOKEN}
      query: {api-version: "1"}
      idle_timeout_s: 30
      prices:
        meta/llama-3.1: {input: 0.0000001, output: 2}
  namespaces:
    evals: {journal: true, ignore_fields: ["input[].id"], ignore_text: ['\d{4}-\d\d-\d\d']}
    "*": {journal: false, budget_usd: 5}
    "R&D é": {max_ttl_s: 86400, within_s: 3600, share: 2.5, budget_usd: 50, budget_period: month, amqp_users: [lab], models: ["gpt-*"]}
  gateway_keys:
    evals: {key_env: EVALS_KEY, namespaces: [evals]}
commonLabels: {team: platform, app.kubernetes.io/name: ignored}
commonAnnotations: {owner: platform}
worker:
  podLabels: {tier: batch}
  priorityClassName: high
  serviceAccount: {create: true, annotations: {example.com/role: resay}}
  envFrom: [{configMapRef: {name: proxies}}]
  extraVolumes: [{name: scratch, emptyDir: {}}]
  extraVolumeMounts: [{name: scratch, mountPath: /scratch}]
  podSecurityContext: {fsGroup: 2000, runAsUser: 1000}
  securityContext: {readOnlyRootFilesystem: false}
  extraEnv: [{name: OTEL_RESOURCE_ATTRIBUTES, value: team=evals}]
  podAnnotations: {team: evals}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: spot, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: gpu, operator: DoesNotExist}]}]
  maxUnavailable: 25%
  keda: {enabled: true, ca: {name: broker}}
gateway:
  service: {type: NodePort, port: 80, annotations: {team: evals}}
  autoscaling: {enabled: true}
  ingress:
    enabled: true
    className: public
    host: resay.example
    tlsSecret: resay-tls
    annotations: {team: evals}
serviceAccountName: runner
user: 1000660000
extraVolumes: [{name: authority, configMap: {name: authority}}]
extraVolumeMounts: [{name: authority, mountPath: /etc/authority}]
tracing: {endpoint: "http://collector:4318", sampleRatio: 1}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}, without: [ResayAttemptConflicts]}
dashboard: {enabled: true}
networkPolicy:
  enabled: true
  egress: [{ports: [{port: 443}, {port: 5672}, {port: 6379}, {port: 8000}, {port: 4318}]}]
