# docs/operations.md says what to do about each.
groups:
  - name: seamline
    rules:
      - alert: SeamlineDown
        expr: up{job="seamline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "An instance cannot be scraped."}

      - alert: SeamlineFailingRequests
        expr: |
          sum by (provider) (rate(seamline_requests_total{outcome=~"upstream-error|unreachable|timeout|cut|fault"}[5m]))
            / sum by (provider) (rate(seamline_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of a provider's requests fail."}

      - alert: SeamlineShedding
        expr: sum by (instance) (rate(seamline_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "An instance is turning requests away with 529."}

      - alert: SeamlineLoopLag
        expr: seamline_loop_lag_seconds > 0.25
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A worker's event loop is falling behind."}

      - alert: SeamlineFault
        expr: sum by (stage) (increase(seamline_faults_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The proxy caught a bug of its own."}

      - alert: SeamlineHealsFailing
        expr: sum by (cause) (increase(seamline_heals_total{outcome="failed", cause!="injection-refused"}[15m])) > 5
        labels: {severity: warning}
        annotations: {summary: "Transcripts are still refused after healing."}

      - alert: SeamlineFailingOver
        expr: sum by (provider) (increase(seamline_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A provider keeps being given up for the next target."}

      - alert: SeamlineCacheMisses
        expr: |
          sum by (provider) (rate(seamline_tokens_total{role="executor", kind="cache_read"}[15m]))
            / sum by (provider) (rate(seamline_tokens_total{role="executor", kind!="output"}[15m])) < 0.5
          and sum by (provider) (rate(seamline_tokens_total{role="executor", kind="cache_write"}[15m])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The prompt cache is written but seldom read."}

      - alert: SeamlineConfigRejected
        expr: sum by (instance) (increase(seamline_config_reloads_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A config edit was refused, and the old config is running."}

      - alert: SeamlineStateUnreachable
        expr: seamline_state_disconnected > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Workers cannot reach Redis."}
