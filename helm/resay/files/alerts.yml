# For compose and for the chart. The chart puts its release's own jobs and namespace in place of
# the two job selectors, so write them exactly as they are written here.
# Every worker reports the same queues, which is why their values go through max.
groups:
  - name: resay
    rules:
      - alert: ResayNoConsumer
        # With no worker there is no series at all, so this looks for the absence of a good one.
        expr: absent(resay_queue_consumers{job="resay-worker", queue=~".+[.]requests"} > 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No worker is taking requests.
          action: Start a worker. If workers are running, their /readyz says what is wrong.

      - alert: ResayProviderNotConsumed
        # Workers leave the queue of a paused provider on purpose.
        expr: |
          label_replace(
            max by (queue) (resay_queue_consumers{job="resay-worker", queue=~".+[.](dispatch|waiting)[.].+"}) == 0
              and max by (queue) (resay_queue_messages{job="resay-worker"}) > 0,
            "provider", "$1$2", "queue", ".+?[.](?:dispatch[.]([^@]+).*|waiting[.](.+)[.][0-9]+)"
          )
          unless on (provider) max_over_time(resay_provider_paused{job="resay-worker"}[5m]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests wait in {{ $labels.queue }}, and no worker takes them.
          action: Read the workers' /readyz and logs. Replace workers that are draining.

      - alert: ResayBacklog
        expr: |
          max by (queue) (
            resay_queue_messages{job="resay-worker", queue=~".+[.](requests|(dispatch|waiting)[.].+)"}
          ) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests wait in {{ $labels.queue }}."
          action: Add workers, unless the provider is paused or at its rate limit.

      - alert: ResayDeadLetters
        expr: max by (queue) (resay_queue_messages{job="resay-worker", queue=~".+[.]dead"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages lie in {{ $labels.queue }}."
          action: Run `resay dead list`, fix the cause, then `resay dead retry` or `resay dead drop`.

      - alert: ResayProviderErrors
        # Rejected requests count only above half, and so do 429s, by which resay finds a limit.
        # The window is shorter than `for`, so that a burst has left it before the alert would fire.
        expr: |
          sum by (provider) (rate(resay_provider_errors_total{job="resay-worker", code!~"provider_rejected|rate_limited"}[3m]))
            / sum by (provider) (rate(resay_provider_duration_seconds_count{job="resay-worker"}[3m])) > 0.1
          or
          sum by (provider) (rate(resay_provider_errors_total{job="resay-worker"}[3m]))
            / sum by (provider) (rate(resay_provider_duration_seconds_count{job="resay-worker"}[3m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.provider }} fail."
          action: See the codes on the dashboard. Check the provider's status, key, credit and limits.

      - alert: ResayProviderPaused
        # During a long pause no call is made, and so none fails.
        expr: min by (provider) (min_over_time(resay_provider_paused{job="resay-worker"}[1m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.provider }} has asked for a long wait, and gets no calls."
          action: Check the provider's status and limits. Its requests wait in the queue.

      - alert: ResayProviderSilent
        # One worker that hears it is enough. A lone call may be a long answer, so it has longer.
        expr: |
          min by (provider) (resay_provider_silent_seconds{job="resay-worker"} > 0) > 120
            and sum by (provider) (resay_provider_calls_in_flight{job="resay-worker"}) >= 3
          or
          min by (provider) (resay_provider_silent_seconds{job="resay-worker"} > 0) > 480
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.provider }} has sent nothing for {{ $value | humanizeDuration }}."
          action: Run `resay stats`, which shows who waits. Check the provider's status.

      - alert: ResayEndpointOut
        # Other endpoints or a fallback may hide it from callers.
        expr: max by (provider, endpoint, cause) (resay_endpoint_problem{job="resay-worker"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Endpoint {{ $labels.endpoint }} of {{ $labels.provider }} is left out: {{ $labels.cause }}."
          action: Run `resay doctor`, which has the provider's words. Renew its key, add credit, or check its status.

      - alert: ResayBudgetLow
        expr: |
          min by (resay_namespace) (resay_budget_left_dollars{job="resay-worker"})
            / max by (resay_namespace) (resay_budget_dollars{job="resay-worker"}) < 0.1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resay_namespace }} has {{ $value | humanizePercentage }} of its budget left."
          action: See `resay stats`. Once it is spent its misses fail, unless you raise budget_usd.

      - alert: ResayBrokerProblem
        expr: max by (cause) (resay_broker_problem{job=~"resay-(worker|gateway)"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "RabbitMQ is up, but does not serve resay: {{ $labels.cause }}."
          action: Run `resay doctor`, which names the alarm or the missing permission.

      - alert: ResayCacheDown
        expr: count(resay_cache_up{job=~"resay-(worker|gateway)"} == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis is away, full or refusing for {{ $value }} of resay's processes.
          action: Run `resay doctor`. Bring Redis back, or give it memory or the rights that are missing.

      - alert: ResayCacheFilling
        # Workers evict answers down to 0.9, so what stays above that is state.
        expr: min(resay_cache_memory_ratio{job="resay-worker"} > 0) > 0.93
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is {{ $value | humanizePercentage }} full, and evicting answers does not help.
          action: Raise maxmemory, or run `resay doctor` to check that its policy is noeviction.

      - alert: ResayBucketProblem
        expr: max by (cause) (resay_bucket_problem{job=~"resay-(worker|gateway)"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The bucket is {{ $labels.cause }}."
          action: Run `resay doctor`. While it is down, the answers in it may be paid for again.

      - alert: ResayAttemptConflicts
        expr: sum(increase(resay_attempt_conflicts_total{job=~"resay-(worker|gateway)"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A caller used one run, turn and attempt for two model calls.
          action: Have it raise run.attempt for every call. Its results carry a warning.

      - alert: ResayGatewayErrors
        expr: |
          sum(rate(resay_gateway_responses_total{job=~"resay-(worker|gateway)", status=~"5.."}[3m]))
            / sum(rate(resay_gateway_responses_total{job=~"resay-(worker|gateway)"}[3m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gateway's responses are 5xx."
          action: Run `resay doctor`. A response's body says if broker, worker or provider failed.
