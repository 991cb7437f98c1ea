# For `promtool test rules`: nothing fires while all is well, and each alert fires on its own symptom.
rule_files: [../../ops/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pgsluice", instance="a"}', values: 1+0x80}
      - {series: 'up{job="pgsluice", instance="b"}', values: 1+0x80}
      - {series: 'up{job="another", instance="c"}', values: 0+0x80}
      - {series: 'pgsluice_leader{job="pgsluice", instance="a"}', values: 1+0x80}
      - {series: 'pgsluice_leader{job="pgsluice", instance="b"}', values: 0+0x80}
      - {series: 'pgsluice_ready{job="pgsluice", instance="a"}', values: 1+0x80}
      - {series: 'pgsluice_queue_oldest_age_seconds{job="pgsluice", lane="bulk", destination="t"}', values: 100+0x80}
      - {series: 'pgsluice_queue_held{job="pgsluice", lane="bulk", destination="t"}', values: 0+0x80}
      - {series: 'pgsluice_queue_used_bytes{job="pgsluice"}', values: 10+0x80}
      - {series: 'pgsluice_queue_limit_bytes{job="pgsluice"}', values: 100+0x80}
      - {series: 'pgsluice_failed_writes_by_destination{job="pgsluice", destination="(other)"}', values: 0+0x80}
      - {series: 'pgsluice_queue_losses{job="pgsluice"}', values: 0+0x80}
      - {series: 'pgsluice_database_readable{job="pgsluice", instance="a"}', values: 1+0x80}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 70m, exp_samples: []}

  - interval: 1m
    input_series:
      - {series: 'up{job="pgsluice-down", instance="a"}', values: 0+0x80}
      - {series: 'pgsluice_ready{job="pgsluice", instance="a"}', values: 0+0x80}
      - {series: 'pgsluice_queue_oldest_age_seconds{job="pgsluice", lane="row", destination="t"}', values: 100+0x80}
      - {series: 'pgsluice_queue_oldest_age_seconds{job="pgsluice", lane="row", destination="p"}', values: 100+0x80}
      - {series: 'pgsluice_queue_held{job="pgsluice", lane="row", destination="t"}', values: 1+0x80}
      - {series: 'pgsluice_queue_paused{job="pgsluice", lane="row", destination="p"}', values: 1+0x80}
      - {series: 'pgsluice_queue_used_bytes{job="pgsluice"}', values: 55+0x80}
      - {series: 'pgsluice_queue_limit_bytes{job="pgsluice"}', values: 100+0x80}
      - {series: 'pgsluice_failed_writes_by_destination{job="pgsluice", destination="t"}', values: 7+0x80}
      - {series: 'pgsluice_queue_losses{job="pgsluice"}', values: 0+0x65 1+0x15}
      - {series: 'pgsluice_ready{job="pgsluice", instance="b"}', values: 1+0x80}
      - {series: 'pgsluice_database_readable{job="pgsluice", instance="b"}', values: 0+0x80}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="PgsluiceNoLeader"}', value: 1}
          - {labels: '{alertname="PgsluiceNotReady"}', value: 1}
          - {labels: '{alertname="PgsluiceCannotConnect"}', value: 1}
          - {labels: '{alertname="PgsluiceBacklogOld"}', value: 1}
          - {labels: '{alertname="PgsluiceDestinationHeld"}', value: 1}
          - {labels: '{alertname="PgsluicePauseForgotten"}', value: 1}
          - {labels: '{alertname="PgsluiceQueueFilling"}', value: 1}
          - {labels: '{alertname="PgsluiceWritesFailing"}', value: 1}
          - {labels: '{alertname="PgsluiceQueueLostWrites"}', value: 1}

  # One installation's targets vanish while another's stay, and then all do.
  - interval: 1m
    input_series:
      - {series: 'up{job="pgsluice-a", instance="a"}', values: 1+0x10 stale}
      - {series: 'pgsluice_leader{job="pgsluice-a", instance="a"}', values: 1+0x10 stale}
      - {series: 'up{job="pgsluice-b", instance="b"}', values: 1+0x30 stale}
      - {series: 'pgsluice_leader{job="pgsluice-b", instance="b"}', values: 1+0x30 stale}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="PgsluiceNoLeader", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{job="pgsluice-a"}', value: 1}]
      - expr: count(ALERTS{alertname="PgsluiceNoLeader", alertstate="firing", job=""})
        eval_time: 40m
        exp_samples: [{labels: '{}', value: 1}]
