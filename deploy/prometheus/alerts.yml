# For replicas that are scraped as job="natter". The Helm chart reads this file, and puts in its own job and namespace.
# Every replica reports the backlog and the partitions of the whole deployment, hence `max`.
groups:
  - name: natter
    rules:
      # With no replica there are no gauges, so none of the other alerts could fire.
      - alert: NatterDown
        expr: absent(natter_ready{job="natter"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica is ready, so nobody gets an answer.
          runbook_url: docs/monitoring.md#natterdown

      - alert: NatterReplicaNotReady
        expr: |
          max by (instance) (up{job="natter"})
            unless on (instance) natter_ready{job="natter"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The replica {{ $labels.instance }} is not ready, or cannot be scraped.
          runbook_url: docs/monitoring.md#natterreplicanotready

      - alert: NatterPartitionUnserved
        expr: max(natter_partitions_unserved{job="natter"}) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Partitions with no live owner: {{ $value }}."
          runbook_url: docs/monitoring.md#natterpartitionunserved

      - alert: NatterBacklogOld
        expr: max(natter_backlog_age_seconds{job="natter"}) > 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Input has waited {{ $value | humanizeDuration }} for a replica to take it.
          runbook_url: docs/monitoring.md#natterbacklogold

      - alert: NatterInputUnanswered
        expr: max(natter_unanswered_age_seconds{job="natter"}) > 600
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A replica has held input for {{ $value | humanizeDuration }} without answering it.
          runbook_url: docs/monitoring.md#natterinputunanswered

      - alert: NatterInboxNearlyFull
        expr: max(natter_inbox_bytes{job="natter"} / natter_inbox_limit_bytes{job="natter"}) >= 0.8
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The inbox is {{ $value | humanizePercentage }} full.
          runbook_url: docs/monitoring.md#natterinboxnearlyfull

      # A store at its limit may go in and out of that state, which would keep resetting a `for`.
      - alert: NatterStorageFull
        expr: max(max_over_time(natter_storage_full{job="natter"}[5m])) == 1
        labels:
          severity: critical
        annotations:
          summary: The storage of NATS is full, and new messages are refused.
          runbook_url: docs/monitoring.md#natterstoragefull

      - alert: NatterStorageNearlyFull
        expr: max(natter_storage_used_bytes{job="natter"} / natter_storage_limit_bytes{job="natter"}) >= 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the storage limit is used."
          runbook_url: docs/monitoring.md#natterstoragenearlyfull

      # An overflow is left out: natter compacts and calls again.
      - alert: NatterModelFailing
        expr: |
          sum by (model) (rate(natter_model_calls_total{job="natter", outcome!~"ok|context_overflow"}[5m]))
            / sum by (model) (rate(natter_model_calls_total{job="natter"}[5m]))
            > 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fail, after retries."
          runbook_url: docs/monitoring.md#nattermodelfailing

      - alert: NatterToolErrors
        expr: |
          sum by (tool) (rate(tool_execution_errors_total{job="natter"}[10m]))
            / sum by (tool) (rate(natter_tool_latency_seconds_count{job="natter"}[10m]))
            > 0.05
          and sum by (tool) (increase(tool_execution_errors_total{job="natter"}[10m])) >= 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.tool }} end in an error."
          runbook_url: docs/monitoring.md#nattertoolerrors

      # Input that crashes replicas is given up on just after a start, maybe before the first scrape, which `increase`
      # cannot see. So a new replica's whole count is taken.
      - alert: NatterDeadLetters
        expr: |
          sum(
            (natter_dead_letters_total{job="natter"} unless natter_dead_letters_total{job="natter"} offset 15m)
              or increase(natter_dead_letters_total{job="natter"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Input went to the dead letters in the last 15 minutes.
          runbook_url: docs/monitoring.md#natterdeadletters

      - alert: NatterTimersLate
        expr: max by (instance) (natter_timer_lag_seconds{job="natter"}) > 30
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Schedules and expiries on {{ $labels.instance }} are {{ $value | humanizeDuration }} late.
          runbook_url: docs/monitoring.md#nattertimerslate

      - alert: NatterEventLoopSlow
        expr: |
          histogram_quantile(0.9, sum by (instance, le) (rate(natter_event_loop_lag_seconds_bucket{job="natter"}[5m])))
            > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The replica {{ $labels.instance }} is short of CPU, or something blocks its event loop.
          runbook_url: docs/monitoring.md#nattereventloopslow
