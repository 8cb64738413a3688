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
            exp_annotations: {summary: "An instance cannot be scraped."}

  - interval: 1m
    input_series:
      - {series: 'seamline_requests_total{provider="bad", outcome="ok"}', values: 0+90x60}
      - {series: 'seamline_requests_total{provider="bad", outcome="cut"}', values: 0+10x60}
      - {series: 'seamline_requests_total{provider="good", outcome="ok"}', values: 0+90x60}
      - {series: 'seamline_requests_total{provider="good", outcome="cut"}', values: 0+1x60}
      - {series: 'seamline_requests_total{provider="good", outcome="cancelled"}', values: 0+20x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFailingRequests
        exp_alerts:
          - exp_labels: {severity: critical, provider: bad}
            exp_annotations: {summary: "Over 5% of a provider's requests fail."}

  - interval: 1m
    input_series:
      - {series: 'seamline_requests_total{instance="bad", outcome="overloaded"}', values: 0+1x60}
      - {series: 'seamline_requests_total{instance="good", outcome="overloaded"}', values: 3x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineShedding
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "An instance is turning requests away with 529."}

  - interval: 1m
    input_series:
      - {series: 'seamline_loop_lag_seconds{instance="bad"}', values: 0.5x60}
      - {series: 'seamline_loop_lag_seconds{instance="good"}', values: 0x58 0.5 0.5}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineLoopLag
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "A worker's event loop is falling behind."}

  - interval: 1m
    input_series:
      - {series: 'seamline_faults_total{stage="repair"}', values: 0x55 1x4}
      - {series: 'seamline_faults_total{stage="other"}', values: 0 1x59}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFault
        exp_alerts:
          - exp_labels: {severity: warning, stage: repair}
            exp_annotations: {summary: "The proxy caught a bug of its own."}

  - interval: 1m
    input_series:
      - {series: 'seamline_heals_total{cause="thinking-refused", outcome="failed"}', values: 0+1x60}
      - {series: 'seamline_heals_total{cause="injection-refused", outcome="failed"}', values: 0+1x60}
      - {series: 'seamline_heals_total{cause="blank-text", outcome="healed"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineHealsFailing
        exp_alerts:
          - exp_labels: {severity: warning, cause: thinking-refused}
            exp_annotations: {summary: "Transcripts are still refused after healing."}

  - interval: 1m
    input_series:
      - {series: 'seamline_failovers_total{provider="bad"}', values: 0+1x60}
      - {series: 'seamline_failovers_total{provider="good"}', values: 0x57 1x2}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineFailingOver
        exp_alerts:
          - exp_labels: {severity: warning, provider: bad}
            exp_annotations: {summary: "A provider keeps being given up for the next target."}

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
            exp_annotations: {summary: "The prompt cache is written but seldom read."}

  - interval: 1m
    input_series:
      - {series: 'seamline_config_reloads_total{instance="bad", outcome="failed"}', values: 0x55 1x4}
      - {series: 'seamline_config_reloads_total{instance="good", outcome="ok"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineConfigRejected
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "A config edit was refused, and the old config is running."}

  - interval: 1m
    input_series:
      - {series: 'seamline_state_disconnected{instance="bad"}', values: 1x60}
      - {series: 'seamline_state_disconnected{instance="good"}', values: 0x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SeamlineStateUnreachable
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "Workers cannot reach Redis."}
