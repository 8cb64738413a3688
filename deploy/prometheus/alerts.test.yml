# promtool test rules deploy/prometheus/alerts.test.yml
# Each test has series that must fire its alert, and near misses that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="seamline", instance="bad"}', values: 0x60}
      - {series: 'up{job="seamline", instance="good"}', values: 1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineDown
        exp_alerts:
          - exp_labels: {severity: critical, job: seamline, instance: bad}
            exp_annotations:
              summary: "bad cannot be scraped."
              runbook_url: docs/monitoring.md#seamlinedown

  - interval: 1m
    input_series:
      - {series: 'seamline_requests_total{provider="bad", outcome="ok"}', values: 0+90x60}
      - {series: 'seamline_requests_total{provider="bad", outcome="cut"}', values: 0+10x60}
      - {series: 'seamline_requests_total{provider="good", outcome="ok"}', values: 0+90x60}
      - {series: 'seamline_requests_total{provider="good", outcome="cut"}', values: 0+1x60}
      - {series: 'seamline_requests_total{provider="good", outcome="cancelled"}', values: 0+20x60}
      - {series: 'seamline_requests_total{provider="one-dead-session", outcome="upstream-error"}', values: 0+4x60}
      - {series: 'seamline_requests_total{provider="busy", outcome="ok"}', values: 0+900x60}
      - {series: 'seamline_requests_total{provider="busy", outcome="cut"}', values: 0+10x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFailingRequests
        exp_alerts:
          - exp_labels: {severity: critical, provider: bad}
            exp_annotations:
              summary: "Over 5% of requests to bad fail."
              runbook_url: docs/monitoring.md#seamlinefailingrequests

  - interval: 1m
    input_series:
      - {series: 'seamline_requests_total{instance="bad", outcome="overloaded"}', values: 0+1x60}
      - {series: 'seamline_requests_total{instance="good", outcome="overloaded"}', values: 3x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineShedding
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad is turning requests away with 529."
              runbook_url: docs/monitoring.md#seamlineshedding

  - interval: 1m
    input_series:
      - {series: 'seamline_worker_busy_ratio{instance="bad"}', values: 0.97x60}
      - {series: 'seamline_worker_busy_ratio{instance="loaded"}', values: 0.8x60}
      - {series: 'seamline_worker_busy_ratio{instance="burst"}', values: 0.1x57 1x2}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineOutOfCpu
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "A worker on bad is out of CPU. Add workers or CPU."
              runbook_url: docs/monitoring.md#seamlineoutofcpu

  - interval: 1m
    input_series:
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="bad", le="8.0"}', values: 0+2x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="bad", le="15.0"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="bad", le="+Inf"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_count{provider="bad"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="good", le="8.0"}', values: 0+16x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="good", le="15.0"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="good", le="+Inf"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_count{provider="good"}', values: 0+20x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="seldom", le="8.0"}', values: 0+0x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="seldom", le="15.0"}', values: 0+1x60}
      - {series: 'seamline_upstream_first_byte_seconds_bucket{provider="seldom", le="+Inf"}', values: 0+1x60}
      - {series: 'seamline_upstream_first_byte_seconds_count{provider="seldom"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineProviderSlow
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad}
            exp_annotations:
              summary: "bad takes over 10 s to begin most answers."
              runbook_url: docs/monitoring.md#seamlineproviderslow

  - interval: 1m
    input_series:
      - {series: 'seamline_queue_waiting{provider="bad", priority="normal"}', values: 3x55 0 2 0 4 1}
      - {series: 'seamline_queue_waiting{provider="batch", priority="low"}', values: 50x60}
      - {series: 'seamline_queue_waiting{provider="burst", priority="normal"}', values: 0x55 90 0x3}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineQueueing
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad}
            exp_annotations:
              summary: "Requests of normal priority keep waiting for a limit of bad."
              runbook_url: docs/monitoring.md#seamlinequeueing

  - interval: 1m
    input_series:
      - {series: 'seamline_advisor_failures_total{provider="bad", cause="auth"}', values: 0+1x60}
      - {series: 'seamline_advisor_failures_total{provider="bad", cause="budget"}', values: 0+9x60}
      - {series: 'seamline_advisor_failures_total{provider="good", cause="overloaded"}', values: 0x55 2x4}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineAdvisorFailing
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad, cause: auth}
            exp_annotations:
              summary: "Seamline's own Advisor keeps failing at bad: auth."
              runbook_url: docs/monitoring.md#seamlineadvisorfailing

  - interval: 1m
    input_series:
      - {series: 'seamline_loop_lag_seconds{instance="bad"}', values: 0.5x60}
      - {series: 'seamline_loop_lag_seconds{instance="good"}', values: 0x58 0.5 0.5}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineLoopLag
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "An event loop on bad is falling behind."
              runbook_url: docs/monitoring.md#seamlinelooplag

  - interval: 1m
    input_series:
      - {series: 'seamline_faults_total{instance="a", stage="repair"}', values: 0x55 1x4}
      - {series: 'seamline_faults_total{instance="a", stage="other"}', values: 0 1x59}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFault
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stage: repair}
            exp_annotations:
              summary: "a caught a bug of its own, in stage repair."
              runbook_url: docs/monitoring.md#seamlinefault

  - interval: 1m
    input_series:
      - {series: 'seamline_heals_total{instance="a", cause="thinking-refused", outcome="failed"}', values: 0+1x60}
      - {series: 'seamline_heals_total{instance="a", cause="injection-refused", outcome="failed"}', values: 0+1x60}
      - {series: 'seamline_heals_total{instance="a", cause="blank-text", outcome="healed"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineHealsFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: thinking-refused}
            exp_annotations:
              summary: "Transcripts on a are still refused after healing thinking-refused."
              runbook_url: docs/monitoring.md#seamlinehealsfailing

  - interval: 1m
    input_series:
      - {series: 'seamline_failovers_total{provider="bad"}', values: 0+1x60}
      - {series: 'seamline_failovers_total{provider="good"}', values: 0x57 1x2}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFailingOver
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad}
            exp_annotations:
              summary: "bad keeps being given up for the next target."
              runbook_url: docs/monitoring.md#seamlinefailingover

  - interval: 1m
    input_series:
      - {series: 'seamline_tokens_total{provider="bad", role="executor", kind="cache_read"}', values: 0+10000x60}
      - {series: 'seamline_tokens_total{provider="bad", role="executor", kind="cache_write"}', values: 0+90000x60}
      - {series: 'seamline_tokens_total{provider="good", role="executor", kind="cache_read"}', values: 0+900000x60}
      - {series: 'seamline_tokens_total{provider="good", role="executor", kind="cache_write"}', values: 0+90000x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineCacheMisses
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad}
            exp_annotations:
              summary: "The prompt cache of bad is written but seldom read."
              runbook_url: docs/monitoring.md#seamlinecachemisses

  - interval: 1m
    input_series:
      - {series: 'seamline_config_reloads_total{instance="bad", outcome="failed"}', values: 0x55 1x4}
      - {series: 'seamline_config_reloads_total{instance="good", outcome="ok"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineConfigRejected
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad refused a config edit, and runs on the old config."
              runbook_url: docs/monitoring.md#seamlineconfigrejected

  - interval: 1m
    input_series:
      - {series: 'seamline_state_disconnected{instance="bad"}', values: 1x60}
      - {series: 'seamline_state_disconnected{instance="good"}', values: 0x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineStateUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "Workers on bad cannot reach Redis."
              runbook_url: docs/monitoring.md#seamlinestateunreachable

  - interval: 1m
    input_series:
      - {series: 'seamline_budget_usd{key="bad"}', values: 200x60}
      - {series: 'seamline_budget_remaining_usd{key="bad"}', values: 19x60}
      - {series: 'seamline_budget_usd{key="small"}', values: 5x60}
      - {series: 'seamline_budget_remaining_usd{key="small"}', values: 1x60}
      - {series: 'seamline_budget_usd{key="closed"}', values: 0x60}
      - {series: 'seamline_budget_remaining_usd{key="closed"}', values: 0x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineBudgetNearlySpent
        exp_alerts:
          - exp_labels: {severity: warning, key: bad}
            exp_annotations:
              summary: "Under a tenth of the budget of bad is left."
              runbook_url: docs/monitoring.md#seamlinebudgetnearlyspent

  - interval: 1m
    input_series:
      - {series: 'seamline_cache_misses_total{instance="a", cause="tools-changed", by="seamline"}', values: 0+1x60}
      - {series: 'seamline_cache_misses_total{instance="a", cause="system-changed", by="client"}', values: 0+1x60}
      - {series: 'seamline_cache_misses_total{instance="a", cause="target-changed", by="seamline"}', values: 0x55 2x4}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineCausedMisses
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: tools-changed}
            exp_annotations:
              summary: "a is itself causing cache misses: tools-changed."
              runbook_url: docs/monitoring.md#seamlinecausedmisses

  - interval: 1m
    input_series:
      - {series: 'seamline_ledger_dropped_total{instance="bad"}', values: 0x55 3x4}
      - {series: 'seamline_ledger_dropped_total{instance="good"}', values: 0 3x59}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineLedgerDropping
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad dropped ledger rows, so spend is undercounted."
              runbook_url: docs/monitoring.md#seamlineledgerdropping
