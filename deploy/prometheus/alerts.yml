# Each runbook_url is a path in the repository. To make it a link, see "Alerts" in docs/monitoring.md.
groups:
  - name: seamline
    rules:
      - alert: SeamlineDown
        expr: up{job="seamline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook_url: docs/monitoring.md#seamlinedown

      # The count is more than one dead session makes by retrying.
      - alert: SeamlineFailingRequests
        expr: |
          sum by (provider) (rate(seamline_requests_total{outcome=~"upstream-error|unreachable|timeout|cut|fault"}[5m]))
            / sum by (provider) (rate(seamline_requests_total[5m])) > 0.05
          and sum by (provider) (increase(seamline_requests_total{outcome=~"upstream-error|unreachable|timeout|cut|fault"}[5m])) > 30
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.provider }} fail."
          runbook_url: docs/monitoring.md#seamlinefailingrequests

      - alert: SeamlineShedding
        expr: sum by (instance) (rate(seamline_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is turning requests away with 529."
          runbook_url: docs/monitoring.md#seamlineshedding

      - alert: SeamlineOutOfCpu
        expr: avg_over_time(seamline_worker_busy_ratio[2m]) > 0.9
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "A worker on {{ $labels.instance }} is out of CPU. Add workers or CPU."
          runbook_url: docs/monitoring.md#seamlineoutofcpu

      - alert: SeamlineProviderSlow
        expr: |
          histogram_quantile(0.5, sum by (provider, le) (rate(seamline_upstream_first_byte_seconds_bucket[5m]))) > 10
          and sum by (provider) (increase(seamline_upstream_first_byte_seconds_count[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.provider }} takes over 10 s to begin most answers."
          runbook_url: docs/monitoring.md#seamlineproviderslow

      # Requests of low priority are meant to wait.
      - alert: SeamlineQueueing
        expr: sum by (provider) (avg_over_time(seamline_queue_waiting{priority="normal"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests of normal priority keep waiting for a limit of {{ $labels.provider }}."
          runbook_url: docs/monitoring.md#seamlinequeueing

      # A key that has spent its budget is no fault of the Advisor's.
      - alert: SeamlineAdvisorFailing
        expr: sum by (provider, cause) (increase(seamline_advisor_failures_total{cause!="budget"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Seamline's own Advisor keeps failing at {{ $labels.provider }}: {{ $labels.cause }}."
          runbook_url: docs/monitoring.md#seamlineadvisorfailing

      - alert: SeamlineLoopLag
        expr: seamline_loop_lag_seconds > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An event loop on {{ $labels.instance }} is falling behind."
          runbook_url: docs/monitoring.md#seamlinelooplag

      - alert: SeamlineFault
        expr: sum by (instance, stage) (increase(seamline_faults_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} caught a bug of its own, in stage {{ $labels.stage }}."
          runbook_url: docs/monitoring.md#seamlinefault

      - alert: SeamlineHealsFailing
        expr: |
          sum by (instance, cause) (increase(seamline_heals_total{outcome="failed", cause!="injection-refused"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Transcripts on {{ $labels.instance }} are still refused after healing {{ $labels.cause }}."
          runbook_url: docs/monitoring.md#seamlinehealsfailing

      - alert: SeamlineFailingOver
        expr: sum by (provider) (increase(seamline_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.provider }} keeps being given up for the next target."
          runbook_url: docs/monitoring.md#seamlinefailingover

      - alert: SeamlineCacheMisses
        expr: |
          sum by (provider) (rate(seamline_tokens_total{role="executor", kind="cache_read"}[15m]))
            / sum by (provider) (rate(seamline_tokens_total{role="executor", kind!="output"}[15m])) < 0.5
          and sum by (provider) (rate(seamline_tokens_total{role="executor", kind="cache_write"}[15m])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The prompt cache of {{ $labels.provider }} is written but seldom read."
          runbook_url: docs/monitoring.md#seamlinecachemisses

      - alert: SeamlineConfigRejected
        expr: sum by (instance) (increase(seamline_config_reloads_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a config edit, and runs on the old config."
          runbook_url: docs/monitoring.md#seamlineconfigrejected

      - alert: SeamlineStateUnreachable
        expr: seamline_state_disconnected > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers on {{ $labels.instance }} cannot reach Redis."
          runbook_url: docs/monitoring.md#seamlinestateunreachable

      - alert: SeamlineBudgetNearlySpent
        expr: min by (key) (seamline_budget_remaining_usd / (seamline_budget_usd > 0)) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Under a tenth of the budget of {{ $labels.key }} is left."
          runbook_url: docs/monitoring.md#seamlinebudgetnearlyspent

      - alert: SeamlineCausedMisses
        expr: sum by (instance, cause) (increase(seamline_cache_misses_total{by="seamline"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is itself causing cache misses: {{ $labels.cause }}."
          runbook_url: docs/monitoring.md#seamlinecausedmisses

      - alert: SeamlineLedgerDropping
        expr: sum by (instance) (increase(seamline_ledger_dropped_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} dropped ledger rows, so spend is undercounted."
          runbook_url: docs/monitoring.md#seamlineledgerdropping
