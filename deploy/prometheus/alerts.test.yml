# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: down once the last replica is gone, and not while one is ready
    interval: 1m
    input_series:
      - { series: 'natter_ready{job="natter", instance="a"}', values: 1x4 stale }
      - { series: 'natter_ready{job="natter", instance="b"}', values: 1x9 stale }
      - { series: 'natter_ready{job="other", instance="c"}', values: 1x20 }
    alert_rule_test:
      - { eval_time: 11m, alertname: NatterDown }
      - eval_time: 12m
        alertname: NatterDown
        exp_alerts: &down
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No replica is ready, so nobody gets an answer.
              runbook_url: docs/monitoring.md#natterdown

  - name: down when the replicas run but have lost NATS, which leaves the backlog unknown
    interval: 1m
    input_series:
      - { series: 'natter_ready{job="natter", instance="a"}', values: 0x5 }
      - { series: 'natter_backlog_age_seconds{job="natter", instance="a"}', values: NaN NaN NaN NaN }
    alert_rule_test:
      - { eval_time: 3m, alertname: NatterDown, exp_alerts: *down }
      - { eval_time: 3m, alertname: NatterBacklogOld }

  - name: a replica that stays unready or unreachable, but not one that drains
    interval: 1m
    input_series:
      - { series: 'up{job="natter", instance="unready"}', values: 1x9 }
      - { series: 'natter_ready{job="natter", instance="unready"}', values: 0x9 }
      - { series: 'up{job="natter", instance="unreachable"}', values: 0x9 }
      - { series: 'up{job="natter", instance="drains"}', values: 1x5 stale }
      - { series: 'natter_ready{job="natter", instance="drains"}', values: 1x4 0 stale }
    alert_rule_test:
      - eval_time: 6m
        alertname: NatterReplicaNotReady
        exp_alerts:
          - exp_labels: { severity: warning, instance: unready }
            exp_annotations:
              summary: The replica unready is not ready, or cannot be scraped.
              runbook_url: docs/monitoring.md#natterreplicanotready
          - exp_labels: { severity: warning, instance: unreachable }
            exp_annotations:
              summary: The replica unreachable is not ready, or cannot be scraped.
              runbook_url: docs/monitoring.md#natterreplicanotready

  - name: unserved partitions are counted once, and a takeover is no alarm
    interval: 1m
    input_series:
      - { series: 'natter_partitions_unserved{job="natter", instance="a"}', values: 0 6 0 2 2 }
      - { series: 'natter_partitions_unserved{job="natter", instance="b"}', values: 0 6 0 2 2 }
      - { series: 'natter_partitions_unserved{job="natter", instance="c"}', values: 0 NaN NaN NaN NaN }
    alert_rule_test:
      - { eval_time: 1m, alertname: NatterPartitionUnserved }
      - eval_time: 4m
        alertname: NatterPartitionUnserved
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "Partitions with no live owner: 2."
              runbook_url: docs/monitoring.md#natterpartitionunserved

  - name: a backlog that grows old
    interval: 1m
    input_series:
      - { series: 'natter_backlog_age_seconds{job="natter", instance="a"}', values: 30x4 60+60x5 }
      - { series: 'natter_backlog_age_seconds{job="natter", instance="b"}', values: 30x4 60+60x5 }
    alert_rule_test:
      - { eval_time: 7m, alertname: NatterBacklogOld }
      - eval_time: 8m
        alertname: NatterBacklogOld
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Input has waited 4m 0s for a replica to take it.
              runbook_url: docs/monitoring.md#natterbacklogold

  - name: a model that fails, but not one that overflows, fails seldom or is idle
    interval: 1m
    input_series:
      - { series: 'natter_model_calls_total{job="natter", model="bad", outcome="ok"}', values: 0+6x12 }
      - { series: 'natter_model_calls_total{job="natter", model="bad", outcome="llm_unavailable"}', values: 0+1x12 }
      - { series: 'natter_model_calls_total{job="natter", model="bad", outcome="llm_rejected"}', values: 0+1x12 }
      - { series: 'natter_model_calls_total{job="natter", model="good", outcome="ok"}', values: 0+20x12 }
      - { series: 'natter_model_calls_total{job="natter", model="good", outcome="llm_rejected"}', values: 0+1x12 }
      - { series: 'natter_model_calls_total{job="natter", model="good", outcome="context_overflow"}', values: 0+9x12 }
      - { series: 'natter_model_calls_total{job="natter", model="idle", outcome="llm_unavailable"}', values: 7x12 }
    alert_rule_test:
      - eval_time: 10m
        alertname: NatterModelFailing
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations:
              summary: 25% of the calls to bad fail, after retries.
              runbook_url: docs/monitoring.md#nattermodelfailing

  - name: tool errors at 6%, but not at 4%, nor the one error of a tool that is seldom called
    interval: 1m
    input_series:
      - { series: 'natter_tool_latency_seconds_count{job="natter", tool="six"}', values: 0+100x15 }
      - { series: 'tool_execution_errors_total{job="natter", tool="six"}', values: 0+6x15 }
      - { series: 'natter_tool_latency_seconds_count{job="natter", tool="four"}', values: 0+100x15 }
      - { series: 'tool_execution_errors_total{job="natter", tool="four"}', values: 0+4x15 }
      - { series: 'natter_tool_latency_seconds_count{job="natter", tool="rare"}', values: 1x7 2x7 }
      - { series: 'tool_execution_errors_total{job="natter", tool="rare"}', values: 0x7 1x7 }
    alert_rule_test:
      - eval_time: 15m
        alertname: NatterToolErrors
        exp_alerts:
          - exp_labels: { severity: warning, tool: six }
            exp_annotations:
              summary: 6% of the calls to six end in an error.
              runbook_url: docs/monitoring.md#nattertoolerrors

  - name: a dead letter alerts for 15 minutes, also one from before a replica's first scrape
    interval: 1m
    input_series:
      - { series: 'natter_dead_letters_total{job="natter", instance="old"}', values: 0x19 1x70 }
      - { series: 'natter_dead_letters_total{job="natter", instance="new"}', values: _x50 1x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: NatterDeadLetters }
      - eval_time: 21m
        alertname: NatterDeadLetters
        exp_alerts: &dead
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Input went to the dead letters in the last 15 minutes.
              runbook_url: docs/monitoring.md#natterdeadletters
      - { eval_time: 40m, alertname: NatterDeadLetters }
      - { eval_time: 52m, alertname: NatterDeadLetters, exp_alerts: *dead }
      - { eval_time: 70m, alertname: NatterDeadLetters }

  - name: only the replica whose timers are late
    interval: 1m
    input_series:
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="a", le="0.25"}', values: 0+50x10 }
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="a", le="0.5"}', values: 0+100x10 }
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="a", le="+Inf"}', values: 0+100x10 }
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="b", le="0.25"}', values: 0+99x10 }
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="b", le="0.5"}', values: 0+100x10 }
      - { series: 'natter_event_loop_lag_seconds_bucket{job="natter", instance="b", le="+Inf"}', values: 0+100x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: NatterEventLoopSlow
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: The replica a is short of CPU, or something blocks its event loop.
              runbook_url: docs/monitoring.md#nattereventloopslow

  - name: input that one replica holds for too long, but not a run of a few minutes
    interval: 1m
    input_series:
      - { series: 'natter_unanswered_age_seconds{job="natter", instance="a"}', values: 0+60x15 }
      - { series: 'natter_unanswered_age_seconds{job="natter", instance="b"}', values: 0+60x5 0x9 }
    alert_rule_test:
      - { eval_time: 12m, alertname: NatterInputUnanswered }
      - eval_time: 13m
        alertname: NatterInputUnanswered
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A replica has held input for 13m 0s without answering it.
              runbook_url: docs/monitoring.md#natterinputunanswered

  - name: an inbox that stays nearly full, but not a burst
    interval: 1m
    input_series:
      - { series: 'natter_inbox_bytes{job="natter", instance="a"}', values: 10 95 10 90x3 }
      - { series: 'natter_inbox_limit_bytes{job="natter", instance="a"}', values: 100x6 }
    alert_rule_test:
      - { eval_time: 1m, alertname: NatterInboxNearlyFull }
      - eval_time: 5m
        alertname: NatterInboxNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The inbox is 90% full.
              runbook_url: docs/monitoring.md#natterinboxnearlyfull

  - name: storage that is full now and then is one alarm, which ends after the recovery
    interval: 1m
    input_series:
      - { series: 'natter_storage_full{job="natter", instance="a"}', values: 0 0 1 0 1 0x10 }
      - { series: 'natter_storage_full{job="natter", instance="b"}', values: 0x15 }
    alert_rule_test:
      - { eval_time: 1m, alertname: NatterStorageFull }
      - eval_time: 3m
        alertname: NatterStorageFull
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The storage of NATS is full, and new messages are refused.
              runbook_url: docs/monitoring.md#natterstoragefull
      - { eval_time: 10m, alertname: NatterStorageFull }

  - name: a quota that is nearly reached, but nothing while no limit is known
    interval: 1m
    input_series:
      - { series: 'natter_storage_used_bytes{job="natter", instance="a"}', values: 85x12 }
      - { series: 'natter_storage_limit_bytes{job="natter", instance="a"}', values: NaN NaN NaN NaN NaN NaN NaN 100x5 }
    alert_rule_test:
      - { eval_time: 6m, alertname: NatterStorageNearlyFull }
      - eval_time: 12m
        alertname: NatterStorageNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: 85% of the storage limit is used.
              runbook_url: docs/monitoring.md#natterstoragenearlyfull

  - name: timers that stay late, but not a burst that is worked off
    interval: 1m
    input_series:
      - { series: 'natter_timer_lag_seconds{job="natter", instance="a"}', values: 0 45 0 0 60 120 180 0 }
      - { series: 'natter_timer_lag_seconds{job="natter", instance="b"}', values: 0x7 }
    alert_rule_test:
      - { eval_time: 3m, alertname: NatterTimersLate }
      - eval_time: 6m
        alertname: NatterTimersLate
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Schedules and expiries on a are 3m 0s late.
              runbook_url: docs/monitoring.md#nattertimerslate
      - { eval_time: 7m, alertname: NatterTimersLate }
