# For `promtool test rules`. Each case names every alert that is firing, so that a false one fails.
rule_files: [../../helm/resay/files/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy, healthy deployment is quiet
    interval: 1m
    input_series:
      - &consuming
        series: resay_queue_consumers{job="resay-worker", instance="a", queue="resay.requests"}
        values: 2x60
      # Two workers see one queue of 600. A burst passes. Results are for others to take.
      - series: resay_queue_messages{job="resay-worker", instance="a", queue="resay.requests"}
        values: 600x60
      - series: resay_queue_messages{job="resay-worker", instance="b", queue="resay.requests"}
        values: 600x60
      - series: resay_queue_messages{job="resay-worker", queue="resay.dispatch.openai"}
        values: 0x20 5000x10 0x30
      - series: resay_queue_messages{job="resay-worker", queue="resay.results"}
        values: 5000x60
      - series: resay_queue_messages{job="resay-worker", queue="resay.dead"}
        values: 0x60
      - series: resay_cache_up{job="resay-worker"}
        values: 1x29 0 1x30
      - series: resay_attempt_conflicts_total{job="resay-worker"}
        values: 3x60
      - &calls
        series: resay_provider_duration_seconds_count{job="resay-worker", provider="openai"}
        values: 0+100x60
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="provider_error"}
        values: 0+5x60
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="provider_rejected"}
        values: 0+30x60
      - series: resay_gateway_responses_total{job="resay-gateway", status="404"}
        values: 0+99x60
      - series: resay_gateway_responses_total{job="resay-gateway", status="502"}
        values: 0+1x60
    promql_expr_test:
      - {expr: &firing 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}

  - name: the last worker goes, and its series with it
    interval: 1m
    input_series:
      - series: resay_queue_consumers{job="resay-worker", queue="resay.requests"}
        values: 1x10 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples: &no_consumer
          - labels: ALERTS{alertname="ResayNoConsumer", alertstate="firing", severity="critical"}
            value: 1

  - name: a worker runs, but does not consume
    interval: 1m
    input_series:
      - series: resay_queue_consumers{job="resay-worker", queue="resay.requests"}
        values: 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: *no_consumer}

  - name: of two queues with no consumer, one belongs to a provider that is paused now and then
    interval: 1m
    input_series:
      - *consuming
      - series: resay_queue_consumers{job="resay-worker", queue="resay.dispatch.openai"}
        values: 0x20
      - series: resay_queue_messages{job="resay-worker", queue="resay.dispatch.openai"}
        values: 9x20
      - series: resay_provider_paused{job="resay-worker", provider="openai"}
        values: 1 0 0 1 0 0 1 0 0 1 0 0
      - series: resay_queue_consumers{job="resay-worker", queue="resay.dispatch.local.gpu"}
        values: 0x20
      - series: resay_queue_messages{job="resay-worker", queue="resay.dispatch.local.gpu"}
        values: 9x20
      - series: resay_provider_paused{job="resay-worker", provider="local.gpu"}
        values: 0x20
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - labels: ALERTS{alertname="ResayProviderNotConsumed", alertstate="firing", severity="critical", provider="local.gpu", queue="resay.dispatch.local.gpu"}
            value: 1

  - name: a backlog stays
    interval: 1m
    input_series:
      - *consuming
      - series: resay_queue_messages{job="resay-worker", instance="a", queue="resay.dispatch.openai"}
        values: 1500x20
      - series: resay_queue_messages{job="resay-worker", instance="b", queue="resay.dispatch.openai"}
        values: 1400x20
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: ALERTS{alertname="ResayBacklog", alertstate="firing", severity="warning", queue="resay.dispatch.openai"}
            value: 1
    alert_rule_test:
      - alertname: ResayBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, queue: resay.dispatch.openai}
            exp_annotations:
              summary: 1500 requests wait in resay.dispatch.openai.
              action: Add workers, unless the provider is paused or at its rate limit.

  - name: a dead letter lies until it is dealt with
    interval: 1m
    input_series:
      - *consuming
      - series: resay_queue_messages{job="resay-worker", queue="resay.dead"}
        values: 1x30 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - labels: ALERTS{alertname="ResayDeadLetters", alertstate="firing", severity="warning", queue="resay.dead"}
            value: 1
      - {expr: *firing, eval_time: 32m, exp_samples: []}

  - name: a fifth of the calls fail
    interval: 1m
    input_series:
      - *consuming
      - *calls
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="provider_error"}
        values: 0+20x60
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: &provider_errors
          - labels: ALERTS{alertname="ResayProviderErrors", alertstate="firing", severity="warning", provider="openai"}
            value: 1

  - name: a revoked key has every call rejected
    interval: 1m
    input_series:
      - *consuming
      - *calls
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="provider_rejected"}
        values: 0+100x60
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: *provider_errors}

  - name: only the gateway has lost Redis
    interval: 1m
    input_series:
      - *consuming
      - series: resay_cache_up{job="resay-worker"}
        values: 1x10
      - series: resay_cache_up{job="resay-gateway"}
        values: 1 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - labels: ALERTS{alertname="ResayCacheDown", alertstate="firing", severity="critical"}
            value: 1

  - name: one attempt is used twice
    interval: 1m
    input_series:
      - *consuming
      - series: resay_attempt_conflicts_total{job="resay-gateway"}
        values: 0x5 1x40
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - labels: ALERTS{alertname="ResayAttemptConflicts", alertstate="firing", severity="info"}
            value: 1
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: the gateway serves hits, and fails on misses
    interval: 1m
    input_series:
      - *consuming
      - series: resay_gateway_responses_total{job="resay-gateway", status="200"}
        values: 0+80x20
      - series: resay_gateway_responses_total{job="resay-gateway", status="503"}
        values: 0+20x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="ResayGatewayErrors", alertstate="firing", severity="warning"}
            value: 1

  - name: ten minutes of 503s, in which one call at a time tries the provider
    interval: 15s
    input_series:
      - series: resay_queue_consumers{job="resay-worker", queue="resay.requests"}
        values: 2x160
      - series: resay_provider_duration_seconds_count{job="resay-worker", provider="openai"}
        values: 0+100x40 4001+1x39 4140+100x80
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="provider_error"}
        values: 0x40 1+1x39 40x80
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: *provider_errors}
      - {expr: *firing, eval_time: 22m, exp_samples: []}

  - name: 48 seconds of 429s and 502s, with no traffic after them
    interval: 15s
    input_series:
      - series: resay_queue_consumers{job="resay-worker", queue="resay.requests"}
        values: 2x120
      - series: resay_provider_duration_seconds_count{job="resay-worker", provider="openai"}
        values: 0x19 500+500x3 2000x100
      - series: resay_provider_errors_total{job="resay-worker", provider="openai", code="rate_limited"}
        values: 0x19 400+400x3 1600x100
      - series: resay_provider_paused{job="resay-worker", provider="openai"}
        values: 0x19 1x3 0x100
      - series: resay_gateway_responses_total{job="resay-gateway", status="502"}
        values: 0x19 100+100x3 400x100
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a provider asks for a wait of a quarter of an hour
    interval: 1m
    input_series:
      - *consuming
      - series: resay_provider_paused{job="resay-worker", provider="openai"}
        values: 0 1x14 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="ResayProviderPaused", alertstate="firing", severity="warning", provider="openai"}
            value: 1
      - {expr: *firing, eval_time: 17m, exp_samples: []}

  - name: an endpoint's key is refused for ten minutes
    interval: 1m
    input_series:
      - *consuming
      - series: resay_endpoint_problem{job="resay-worker", provider="openai", endpoint="2", cause="key_refused"}
        values: 0 1x10 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - labels: ALERTS{alertname="ResayEndpointOut", alertstate="firing", severity="warning", provider="openai", endpoint="2", cause="key_refused"}
            value: 1
      - {expr: *firing, eval_time: 13m, exp_samples: []}

  - name: a provider's limit is found from its 429s, and nobody takes one of its lanes
    interval: 1m
    input_series:
      - *consuming
      - series: resay_provider_duration_seconds_count{job="resay-worker", provider="local.gpu"}
        values: 0+1000x20
      - series: resay_provider_errors_total{job="resay-worker", provider="local.gpu", code="rate_limited"}
        values: 0+120x20
      - series: resay_queue_consumers{job="resay-worker", queue="resay.waiting.local.gpu.2"}
        values: 0x20
      - series: resay_queue_messages{job="resay-worker", queue="resay.waiting.local.gpu.2"}
        values: 7x20
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="ResayProviderNotConsumed", alertstate="firing", severity="critical", provider="local.gpu", queue="resay.waiting.local.gpu.2"}
            value: 1

  - name: the broker has an alarm
    interval: 1m
    input_series:
      - *consuming
      - series: resay_broker_problem{job="resay-gateway", cause="alarm"}
        values: 0 1x10
      - series: resay_broker_problem{job="resay-gateway", cause="permission"}
        values: 0x11
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - labels: ALERTS{alertname="ResayBrokerProblem", alertstate="firing", severity="critical", cause="alarm"}
            value: 1

  - name: a budget runs low, and begins again
    interval: 1m
    input_series:
      - *consuming
      - series: resay_budget_dollars{job="resay-worker", resay_namespace="search"}
        values: 50x30
      - series: resay_budget_left_dollars{job="resay-worker", resay_namespace="search"}
        values: 6x10 4x10 50x8
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="ResayBudgetLow", alertstate="firing", severity="warning", resay_namespace="search"}
            value: 1
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: nobody takes a team's queue
    interval: 1m
    input_series:
      - *consuming
      - series: resay_queue_consumers{job="resay-worker", queue="resay.dispatch.openai@search"}
        values: 0x30
      - series: resay_queue_messages{job="resay-worker", queue="resay.dispatch.openai@search"}
        values: 5x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="ResayProviderNotConsumed", alertstate="firing", severity="critical", provider="openai", queue="resay.dispatch.openai@search"}
            value: 1

  - name: one provider goes silent, one thinks over a lone call, and one worker still hears a third
    interval: 1m
    input_series:
      - *consuming
      - series: resay_provider_silent_seconds{job="resay-worker", instance="a", provider="openai"}
        values: 0+60x10
      - series: resay_provider_silent_seconds{job="resay-worker", instance="idle", provider="openai"}
        values: 0x10
      - series: resay_provider_calls_in_flight{job="resay-worker", provider="openai"}
        values: 64x10
      - series: resay_provider_silent_seconds{job="resay-worker", provider="gemini"}
        values: 0+60x10
      - series: resay_provider_calls_in_flight{job="resay-worker", provider="gemini"}
        values: 1x10
      - series: resay_provider_silent_seconds{job="resay-worker", instance="a", provider="anthropic"}
        values: 0+60x10
      - series: resay_provider_silent_seconds{job="resay-worker", instance="b", provider="anthropic"}
        values: 2x10
      - series: resay_provider_calls_in_flight{job="resay-worker", provider="anthropic"}
        values: 64x10
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="ResayProviderSilent", alertstate="firing", severity="critical", provider="openai"}
            value: 1

  - name: state fills Redis, and the bucket goes down
    interval: 1m
    input_series:
      - *consuming
      - series: resay_cache_memory_ratio{job="resay-worker"}
        values: 0.9x10 0.96x10
      - series: resay_bucket_problem{job="resay-gateway", cause="down"}
        values: 0x10 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - labels: ALERTS{alertname="ResayCacheFilling", alertstate="firing", severity="warning"}
            value: 1
          - labels: ALERTS{alertname="ResayBucketProblem", alertstate="firing", severity="warning", cause="down"}
            value: 1
