# For `promtool test rules`. In each case the service `bad` fires the alert, and the near misses do not.
rule_files: [../../charts/pagetide/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: down
    interval: 1m
    input_series:
      # A crash loop changes its reason, which must not restart the clock.
      - series: pagetide_service_condition{namespace="a", service="bad", type="Ready", reason="Starting"}
        values: 0 0 stale _ 0 0 stale
      - series: pagetide_service_condition{namespace="a", service="bad", type="Ready", reason="ServerFailed"}
        values: _ _ 0 0 stale _ 0x10
      - series: pagetide_service_condition{namespace="a", service="downloading", type="Ready", reason="Starting"}
        values: 0x20
      - series: pagetide_service_condition{namespace="a", service="at-zero", type="Ready", reason="ScaledToZero"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 6m, alertname: PagetideServiceDown}
      - eval_time: 7m
        alertname: PagetideServiceDown
        exp_alerts:
          - exp_labels: &critical {namespace: a, service: bad, severity: critical}
            exp_annotations: {summary: a/bad cannot serve requests}

  - name: stuck
    interval: 1m
    input_series:
      - series: vllm:num_requests_waiting{job="pagetide", component="router", namespace="a", service="bad"}
        values: 2x20
      - series: pagetide_router_backends{namespace="a", service="bad"}
        values: 0x20
      - series: vllm:num_requests_waiting{job="pagetide", component="router", namespace="a", service="started"}
        values: 2x20
      - series: pagetide_router_backends{namespace="a", service="started"}
        values: 0x8 1x12
      - series: vllm:num_requests_waiting{job="pagetide", component="router", namespace="a", service="at-zero"}
        values: 0x20
      - series: pagetide_router_backends{namespace="a", service="at-zero"}
        values: 0x20
    alert_rule_test:
      - eval_time: 11m
        alertname: PagetideRequestsStuck
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: "Requests are queued for a/bad, which has no server"}

  - name: failing
    interval: 1m
    input_series:
      - series: vllm:request_success_total{job="pagetide", component="server", namespace="a", service="bad", finished_reason="stop"}
        values: 0+80x20
      - series: vllm:request_success_total{job="pagetide", component="server", namespace="a", service="bad", finished_reason="error"}
        values: 0+10x20
      - series: pagetide_requests_refused_total{component="server", namespace="a", service="bad"}
        values: 0+4x20
      - series: pagetide_router_refusals_total{component="router", namespace="a", service="bad"}
        values: 0+6x20
      - series: pagetide_router_refusals_total{component="router", namespace="a", service="serverless"}
        values: 0+6x20
      - series: vllm:request_success_total{job="pagetide", component="server", namespace="a", service="fine", finished_reason="stop"}
        values: 0+100x20
      - series: pagetide_router_refusals_total{component="router", namespace="a", service="fine"}
        values: 0+4x20
      - series: vllm:request_success_total{job="vllm", component="server", namespace="a", service="not-ours", finished_reason="error"}
        values: 0+10x20
    alert_rule_test:
      - eval_time: 15m
        alertname: PagetideRequestsFailing
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: a/bad rejects or fails 20% of its requests}
          - exp_labels: {namespace: a, service: serverless, severity: critical}
            exp_annotations: {summary: a/serverless rejects or fails 100% of its requests}

  - name: slow in the router, though quick in the server
    interval: 1m
    input_series:
      - series: pagetide_router_queue_time_seconds_bucket{component="router", namespace="a", service="bad", le="10"}
        values: 0+10x30
      - series: pagetide_router_queue_time_seconds_bucket{component="router", namespace="a", service="bad", le="+Inf"}
        values: 0+10x30
      - series: vllm:time_to_first_token_seconds_bucket{job="pagetide", component="server", namespace="a", service="bad", le="1"}
        values: 0+10x30
      - series: vllm:time_to_first_token_seconds_bucket{job="pagetide", component="server", namespace="a", service="bad", le="+Inf"}
        values: 0+10x30
      - series: pagetide_service_time_to_first_token_target_seconds{namespace="a", service="bad"}
        values: 2x30
      - series: vllm:time_to_first_token_seconds_bucket{job="pagetide", component="server", namespace="a", service="high-target", le="10"}
        values: 0+10x30
      - series: vllm:time_to_first_token_seconds_bucket{job="pagetide", component="server", namespace="a", service="high-target", le="+Inf"}
        values: 0+10x30
      - series: pagetide_service_time_to_first_token_target_seconds{namespace="a", service="high-target"}
        values: 20x30
    alert_rule_test:
      - eval_time: 20m
        alertname: PagetideSlowFirstToken
        exp_alerts:
          - exp_labels: &warning {namespace: a, service: bad, severity: warning}
            exp_annotations: {summary: "The p90 time to first token of a/bad is 9s, above its target"}

  - name: at the limit
    interval: 1m
    input_series:
      - {series: 'pagetide_service_waiting_requests{namespace="a", service="bad"}', values: 9x20}
      - {series: 'pagetide_service_waiting_requests_target{namespace="a", service="bad"}', values: 4x20}
      - {series: 'pagetide_service_desired_replicas{namespace="a", service="bad"}', values: 2x20}
      - {series: 'pagetide_service_max_replicas{namespace="a", service="bad"}', values: 2x20}
      - {series: 'pagetide_service_waiting_requests{namespace="a", service="within-target"}', values: 8x20}
      - {series: 'pagetide_service_waiting_requests_target{namespace="a", service="within-target"}', values: 4x20}
      - {series: 'pagetide_service_desired_replicas{namespace="a", service="within-target"}', values: 2x20}
      - {series: 'pagetide_service_max_replicas{namespace="a", service="within-target"}', values: 2x20}
      - {series: 'pagetide_service_waiting_requests{namespace="a", service="growing"}', values: 9x20}
      - {series: 'pagetide_service_waiting_requests_target{namespace="a", service="growing"}', values: 4x20}
      - {series: 'pagetide_service_desired_replicas{namespace="a", service="growing"}', values: 2x20}
      - {series: 'pagetide_service_max_replicas{namespace="a", service="growing"}', values: 3x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: PagetideAtMaxReplicas
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad is at maxReplicas with 9 requests waiting}

  - name: rollout
    interval: 1m
    input_series:
      - series: pagetide_service_condition{namespace="a", service="bad", type="UpToDate", reason="NoGPUFree"}
        values: 0x40
      - series: pagetide_service_condition{namespace="a", service="slow", type="UpToDate"}
        values: 0x25 1x15
    alert_rule_test:
      - eval_time: 31m
        alertname: PagetideRolloutStuck
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad has not rolled out its current spec}

  - name: dying
    interval: 1m
    input_series:
      - {series: 'pagetide_router_losses_total{namespace="a", service="bad"}', values: 0 5x9 9x9 14x9}
      - {series: 'pagetide_router_losses_total{namespace="a", service="once"}', values: 0 5x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: PagetideServersDying}
      - eval_time: 22m
        alertname: PagetideServersDying
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: Servers of a/bad keep failing with requests in flight}

  - name: preempting
    interval: 1m
    input_series:
      - series: vllm:num_preemptions_total{job="pagetide", namespace="a", service="bad"}
        values: 0+20x20
      - series: vllm:request_success_total{job="pagetide", component="server", namespace="a", service="bad"}
        values: 0+100x20
      - series: vllm:num_preemptions_total{job="pagetide", namespace="a", service="rarely"}
        values: 0+5x20
      - series: vllm:request_success_total{job="pagetide", component="server", namespace="a", service="rarely"}
        values: 0+100x20
    alert_rule_test:
      - eval_time: 18m
        alertname: PagetidePreempting
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: a/bad keeps running out of KV cache}

  - name: the operator restarts, and later stays down
    interval: 1m
    input_series:
      - series: up{job="pagetide", component="operator", namespace="pagetide"}
        values: 1 0 0 1x5 stale
    alert_rule_test:
      - {eval_time: 8m, alertname: PagetideOperatorDown}
      - eval_time: 15m
        alertname: PagetideOperatorDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The Pagetide operator is down, so no service is autoscaled"}

  - name: one watch stalls
    interval: 1m
    input_series:
      - series: pagetide_operator_watch_progress_timestamp_seconds{namespace="pagetide", kind="LLMService"}
        values: 0+60x30
      - series: pagetide_operator_watch_progress_timestamp_seconds{namespace="pagetide", kind="Pod"}
        values: 0+60x10 600x20
    alert_rule_test:
      - {eval_time: 12m, alertname: PagetideOperatorStalled}
      - eval_time: 20m
        alertname: PagetideOperatorStalled
        exp_alerts:
          - exp_labels: {namespace: pagetide, severity: warning}
            exp_annotations: {summary: The Pagetide operator has a stalled watch on the API server}

  - name: reconciling
    interval: 1m
    input_series:
      - {series: 'pagetide_service_reconcile_errors_total{namespace="a", service="bad"}', values: 0+12x20}
      - {series: 'pagetide_service_reconcile_errors_total{namespace="a", service="transient"}', values: 0 12x20}
    alert_rule_test:
      - eval_time: 17m
        alertname: PagetideReconcileFailing
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: The operator keeps failing to reconcile a/bad}
