# A Prometheus rule file, which the chart wraps in a PrometheusRule. docs/operations.md has each alert's runbook.
groups:
  - name: pagetide
    rules:
      - alert: PagetideServiceDown
        # A new service that has only ever been starting may still be downloading.
        expr: |
          max by (namespace, service) (pagetide_service_condition{type="Ready"}) == 0
          and on (namespace, service)
          last_over_time(pagetide_service_condition{type="Ready", reason!="Starting"}[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} cannot serve requests"

      - alert: PagetideRequestsStuck
        # Router metrics need no operator. A service that fails to scale from zero is still Ready.
        expr: |
          sum by (namespace, service) (vllm:num_requests_waiting{job="pagetide", component="router"}) > 0
          and max by (namespace, service) (pagetide_router_backends) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests are queued for {{ $labels.namespace }}/{{ $labels.service }}, which has no server"

      - alert: PagetideRequestsFailing
        expr: |
          sum by (namespace, service) (
            rate(vllm:request_success_total{job="pagetide", finished_reason="error"}[5m])
            or rate(pagetide_requests_refused_total[5m]) or rate(pagetide_router_refusals_total[5m])
          ) / sum by (namespace, service) (
            rate(vllm:request_success_total{job="pagetide", component="server"}[5m])
            or rate(pagetide_requests_refused_total[5m]) or rate(pagetide_router_refusals_total[5m])
          ) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.service }} rejects or fails
            {{ $value | humanizePercentage }} of its requests

      - alert: PagetideSlowFirstToken
        # A server's TTFT excludes the time in the router's queue.
        expr: |
          max by (namespace, service) (histogram_quantile(0.9, sum by (namespace, service, component, le) (
            rate(vllm:time_to_first_token_seconds_bucket{job="pagetide", component="server"}[5m])
            or rate(pagetide_router_queue_time_seconds_bucket[5m])
          ))) > max by (namespace, service) (pagetide_service_time_to_first_token_target_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The p90 time to first token of {{ $labels.namespace }}/{{ $labels.service }} is
            {{ $value | humanizeDuration }}, above its target

      - alert: PagetideAtMaxReplicas
        expr: |
          max by (namespace, service) (
            pagetide_service_waiting_requests
            > pagetide_service_waiting_requests_target * pagetide_service_desired_replicas
            and pagetide_service_desired_replicas >= pagetide_service_max_replicas
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} is at maxReplicas with {{ $value }} requests waiting"

      - alert: PagetideRolloutStuck
        expr: |
          max by (namespace, service) (pagetide_service_condition{type="UpToDate"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} has not rolled out its current spec"

      - alert: PagetideServersDying
        expr: |
          sum by (namespace, service) (increase(pagetide_router_losses_total[15m])) > 0
        # Longer than the window, so that one failure does not fire it.
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Servers of {{ $labels.namespace }}/{{ $labels.service }} keep failing with requests in flight"

      - alert: PagetidePreempting
        expr: |
          sum by (namespace, service) (rate(vllm:num_preemptions_total{job="pagetide"}[5m]))
          / sum by (namespace, service) (rate(vllm:request_success_total{job="pagetide", component="server"}[5m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} keeps running out of KV cache"

      - alert: PagetideOperatorDown
        expr: |
          absent(up{job="pagetide", component="operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The Pagetide operator is down, so no service is autoscaled

      - alert: PagetideOperatorStalled
        expr: |
          time() - min by (namespace) (pagetide_operator_watch_progress_timestamp_seconds) > 180
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The Pagetide operator has a stalled watch on the API server

      - alert: PagetideReconcileFailing
        expr: |
          sum by (namespace, service) (increase(pagetide_service_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator keeps failing to reconcile {{ $labels.namespace }}/{{ $labels.service }}"
