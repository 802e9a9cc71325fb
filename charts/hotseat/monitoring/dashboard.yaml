# The Grafana dashboard, in short. templates/monitoring.yaml lays it out and makes Grafana's JSON of it.
# A panel's `queries` go from legend to PromQL. Its `width` is of 24, and 8 by default.
- row: Fleet
  panels:
    - {title: Leaders, type: stat, width: 4, queries: {leaders: sum(hotseat_operator_leader)}}
    - title: GPUs in service
      type: stat
      width: 4
      queries: {GPUs: sum(1 - max by (gpu) (hotseat_gpu_cordoned))}
    - title: GPUs cordoned
      type: stat
      width: 4
      queries: {GPUs: sum(max by (gpu) (hotseat_gpu_cordoned))}
    - title: Models ready
      type: stat
      width: 4
      queries:
        models: sum(max by (model) (hotseat_model_condition{condition="Ready"}))
    - title: Models degraded
      type: stat
      width: 4
      queries:
        models: sum(max by (model) (hotseat_model_condition{condition="Degraded"}))
    - title: Requests waiting
      type: stat
      width: 4
      queries: {requests: sum(max by (model) (hotseat_model_waiting_requests))}
- row: GPUs
  panels:
    - title: Share of memory booked
      unit: percentunit
      queries:
        "{{gpu}}": max by (gpu) (hotseat_gpu_booked_bytes{gpu=~"$gpu"} / hotseat_gpu_capacity_bytes)
    - title: Bookings
      unit: bytes
      queries:
        "{{replica}} on {{gpu}}": max by (gpu, replica) (hotseat_replica_booked_bytes{gpu=~"$gpu"})
    - title: Turns a minute
      queries:
        "{{gpu}}": 60 * max by (gpu) (rate(hotseat_gpu_turns_total{gpu=~"$gpu"}[$__rate_interval]))
    - title: GPUs by health
      queries:
        "{{verdict}}": sum by (verdict) (max by (gpu, verdict) (hotseat_gpu_health{gpu=~"$gpu"}))
    - title: Probe time, p99
      unit: s
      queries:
        "{{node}}": histogram_quantile(0.99, sum by (node, le) (rate(hotseat_agent_probe_seconds_bucket[$__rate_interval])))
    - title: Failed probes a minute
      queries:
        "{{node}}": 60 * sum by (node) (rate(hotseat_agent_probe_failures_total[$__rate_interval]))
- row: Models
  panels:
    - title: Replicas by state
      queries:
        "{{state}}": sum by (state) (max by (model, state) (hotseat_model_replicas{model=~"$model"}))
    - title: Requests waiting for a turn
      queries:
        "{{model}}": max by (model) (hotseat_model_waiting_requests{model=~"$model"})
    - title: Requests at the replicas
      queries:
        "{{model}}": max by (model) (hotseat_model_open_requests{model=~"$model"})
- row: Gateway
  panels:
    - title: Requests by status
      unit: reqps
      queries:
        "{{code}}": sum by (code) (rate(hotseat_gateway_requests_total{model=~"($model)(/.+)?"}[$__rate_interval]))
    - title: Requests in flight
      queries:
        "{{model}}": sum by (model) (hotseat_gateway_open_requests{model=~"($model)(/.+)?"})
    - title: Failovers a minute
      queries:
        "{{model}}": 60 * sum by (model) (rate(hotseat_gateway_failovers_total{model=~"($model)(/.+)?"}[$__rate_interval]))
    - title: Time to a stream's first token, p99
      unit: s
      width: 12
      queries:
        "{{model}}": histogram_quantile(0.99, sum by (model, le) (rate(hotseat_gateway_first_token_seconds_bucket{model=~"($model)(/.+)?"}[$__rate_interval])))
    - title: Time to the whole answer, p99
      unit: s
      width: 12
      queries:
        "{{model}}": histogram_quantile(0.99, sum by (model, le) (rate(hotseat_gateway_request_seconds_bucket{model=~"($model)(/.+)?"}[$__rate_interval])))
- row: Engines
  panels:
    - title: Tokens made a second
      queries:
        "{{namespace}}/{{model_name}}": sum by (namespace, model_name) (rate(vllm:generation_tokens_total[$__rate_interval]))
    - title: Wait for the GPU, p99
      unit: s
      queries:
        "{{namespace}}/{{model_name}}": histogram_quantile(0.99, sum by (namespace, model_name, le) (rate(hotseat_gpu_wait_seconds_bucket[$__rate_interval])))
    - title: KV cache in use
      unit: percentunit
      queries:
        "{{namespace}}/{{model_name}}": max by (namespace, model_name) (vllm:kv_cache_usage_perc)
- row: Operator
  panels:
    - title: Lease writes
      unit: s
      queries:
        p50: histogram_quantile(0.5, sum by (le) (rate(hotseat_operator_lease_write_seconds_bucket[$__rate_interval])))
        p99: histogram_quantile(0.99, sum by (le) (rate(hotseat_operator_lease_write_seconds_bucket[$__rate_interval])))
    - title: Objects waiting to be reconciled
      queries: {queued: sum(hotseat_operator_queue_depth)}
    - title: Reconcile errors a minute
      queries:
        errors: 60 * sum(rate(hotseat_operator_reconcile_errors_total[$__rate_interval]))
