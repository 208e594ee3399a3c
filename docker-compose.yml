# resay on one machine. See docs/how-to/deploying.md.
#
#   docker compose up -d --build --wait --scale worker=3
#   docker compose --profile monitoring up -d --scale worker=3     adds Prometheus and Grafana
#   docker compose --profile bucket up -d                          adds MinIO, for RESAY_BUCKET_URL
#
# The model "scripted" needs no key. For real ones, put OPENAI_API_KEY, ANTHROPIC_API_KEY or
# GEMINI_API_KEY in .env.
name: resay

x-container: &container
  build: .
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp] # for commands run with docker compose exec
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-resay: &resay
  <<: *container
  volumes:
    - ./deploy/resay.toml:/etc/resay/resay.toml:ro
  stop_grace_period: 930s # drain_s, and time to close

x-settings: &settings
  RESAY_CONFIG: /etc/resay/resay.toml
  RESAY_AMQP_URL: amqp://${RABBITMQ_USER:-guest}:${RABBITMQ_PASSWORD:-guest}@rabbitmq:5672/
  RESAY_REDIS_URL: redis://redis:6379/0
  RESAY_BUCKET_URL: ${RESAY_BUCKET_URL:-}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

services:
  rabbitmq:
    image: rabbitmq:4.2.9-management
    hostname: rabbitmq # the data's folder is named after it
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_USER:-guest}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-guest}
    ports:
      - 127.0.0.1:${AMQP_PORT:-5672}:5672
      - 127.0.0.1:${MANAGEMENT_PORT:-15672}:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./deploy/rabbitmq.conf:/etc/rabbitmq/conf.d/20-resay.conf:ro
    stop_grace_period: 60s
    healthcheck:
      <<: *often
      # The port opens last. rabbitmq-diagnostics would start an Erlang VM for each check.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/5672"]

  redis:
    image: redis:8.8.2
    restart: unless-stopped
    # resay makes room by itself, and evicts only answers.
    command: >-
      redis-server --appendonly yes
      --maxmemory ${REDIS_MAXMEMORY:-1gb} --maxmemory-policy noeviction
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]

  # No published port and no container name, so that it scales.
  worker:
    <<: *resay
    command: [worker]
    environment:
      <<: *settings
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
      GEMINI_API_KEY: ${GEMINI_API_KEY:-}
    depends_on:
      rabbitmq: {condition: service_healthy}
      redis: {condition: service_healthy}
      scripted: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

  gateway:
    <<: *resay
    command: [gateway]
    environment:
      <<: *settings
      RESAY_GATEWAY_KEY: ${RESAY_GATEWAY_KEY:-} # once it is set, every caller needs it
      RESAY_GATEWAY_ALLOW_ANYONE: "true" # the port is published on loopback only
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-8080}:8080
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]

  # Answers the model "scripted". There is no model behind it.
  scripted:
    <<: *container
    command: [scripted-provider, --host, 0.0.0.0, --port, "9100"]
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/9100"]

  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    profiles: [bucket]
    restart: unless-stopped
    entrypoint: [sh, -c]
    command: ["mkdir -p /data/resay && exec minio server --quiet --address :9000 /data"]
    environment:
      MINIO_ROOT_USER: resay
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:-resay-bucket}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes:
      - minio:/data
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/9000"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - prometheus:/prometheus
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/resay/files/alerts.yml:/etc/prometheus/alerts.yml:ro
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.3.1
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/resay.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/grafana-datasource.yml:/etc/grafana/provisioning/datasources/resay.yml:ro
      - ./deploy/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/resay.yml:ro
      - ./helm/resay/files/dashboard.json:/etc/grafana/dashboards/resay.json:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

volumes:
  rabbitmq:
  redis:
  minio:
  prometheus:
  grafana:
