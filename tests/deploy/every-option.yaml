# Values that turn on every option of the chart.
image:
  repository: registry.example/resay
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullSecrets: [registry]
secrets:
  elsewhere:
    LOCAL_KEY: {name: vllm, key: token}
settings:
  prefix: team
  drain_s: 45.5
  max_request_bytes: 100000000
  providers:
    openai: {concurrency: 100, tokens_per_minute: 2000000}
    local.gpu:
      base_url: http://vllm:8000/v1
      api_key_env: LOCAL_KEY
      account: 'R&D "east" é'
      models: ["llama*"]
      concurrency: 8
      stream_usage: false
      prices:
        meta/llama-3.1: {input: 0.0000001, output: 2}
  gateway_keys:
    evals: {key_env: EVALS_KEY, namespaces: [evals]}
worker:
  extraEnv: [{name: OTEL_RESOURCE_ATTRIBUTES, value: team=evals}]
  podAnnotations: {team: evals}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: spot, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: gpu, operator: DoesNotExist}]}]
  maxUnavailable: 25%
  keda: {enabled: true}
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
