# For `promtool test rules`: which alerts fire, and for which tables.
rule_files: [../../config/alerts.yml]
tests:
  - name: all is well
    interval: 1m
    input_series:
      - {series: 'up{job="varved"}', values: 1x40}
      - {series: varved_ready, values: 0 0 1x38}
      - {series: varved_config_reload_refused, values: 0x40}
      - {series: varved_memory_resident_bytes, values: 100x40}
      - {series: varved_memory_budget_bytes, values: 100x40}
      - {series: 'varved_table_state{table="held", state="paused"}', values: 1x40}
      - {series: 'varved_table_state{table="held", state="running"}', values: 0x40}
      - {series: 'varved_table_state{table="held", state="stopped"}', values: 0x40}
      - {series: 'varved_lag_seconds{table="held"}', values: 9000x40}
      - {series: 'varved_table_waiting{table="held"}', values: 0x40}
      - {series: 'varved_dead_letters_stored{table="held"}', values: 0x40}
      - {series: 'varved_compaction_backlog_logs{table="held"}', values: 96x40}
      - {series: 'varved_file_groups{table="held"}', values: 3x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 40m, exp_samples: []}

  - name: nothing is
    interval: 1m
    input_series:
      - {series: 'up{job="varved"}', values: 0x40}
      - {series: varved_ready, values: 0x40}
      - {series: varved_config_reload_refused, values: 1x40}
      - {series: varved_task_restarts_total, values: 0x20 1x20}
      - {series: varved_memory_resident_bytes, values: 120x40}
      - {series: varved_memory_budget_bytes, values: 100x40}
      - {series: 'varved_table_state{table="broken", state="stopped"}', values: 1x40}
      - {series: 'varved_table_state{table="slow", state="running"}', values: 1x40}
      - {series: 'varved_lag_seconds{table="slow"}', values: 400x40}
      - {series: 'varved_table_waiting{table="slow"}', values: 1x40}
      - {series: 'varved_dead_letters_stored{table="slow"}', values: 2x40}
      - {series: 'varved_compaction_backlog_logs{table="slow"}', values: 200x40}
      - {series: 'varved_file_groups{table="slow"}', values: 3x40}
    promql_expr_test:
      - expr: count by (alertname, table) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="VarvedDown"}', value: 1}
          - {labels: '{alertname="VarvedNotReady"}', value: 1}
          - {labels: '{alertname="VarvedOverMemory"}', value: 1}
          - {labels: '{alertname="VarvedReloadRefused"}', value: 1}
          - {labels: '{alertname="VarvedTaskDied"}', value: 1}
          - {labels: '{alertname="VarvedTableStopped", table="broken"}', value: 1}
          - {labels: '{alertname="VarvedTableWaiting", table="slow"}', value: 1}
          - {labels: '{alertname="VarvedTableBehind", table="slow"}', value: 1}
          - {labels: '{alertname="VarvedDeadLetters", table="slow"}', value: 1}
          - {labels: '{alertname="VarvedCompactionBehind", table="slow"}', value: 1}
