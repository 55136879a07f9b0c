# Prometheus alert rules. Name this file under `rule_files`, and the scrape job `varved`. See docs/guides/operations.md.
groups:
  - name: varved
    rules:
      - alert: VarvedDown
        expr: up{job="varved"} == 0 or absent(up{job="varved"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "varved {{ $labels.instance }} does not answer"

      - alert: VarvedNotReady
        expr: varved_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "varved {{ $labels.instance }} is not ready, and /readyz says why"

      - alert: VarvedTableStopped
        expr: varved_table_state{state="stopped"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} has stopped. The status page has the cause, and the command that mends it"

      - alert: VarvedTableWaiting
        expr: varved_table_waiting == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} is waiting for its topic, or for an outage to pass"

      # Keep the limit well above the longest `commit_interval`.
      - alert: VarvedTableBehind
        expr: varved_lag_seconds > 300 and ignoring (state) varved_table_state{state="running"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} is {{ $value | humanizeDuration }} behind"

      - alert: VarvedDeadLetters
        expr: varved_dead_letters_stored > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has {{ $value }} dead letter(s), which `varved dead-letters list` shows"

      # A file group is compacted at 32 logs.
      - alert: VarvedCompactionBehind
        expr: varved_compaction_backlog_logs > 64 * varved_file_groups
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} gains logs faster than they are compacted, so its reads are slow"

      - alert: VarvedOverMemory
        expr: varved_memory_resident_bytes > 1.1 * varved_memory_budget_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "varved {{ $labels.instance }} uses more than its `memory`"

      - alert: VarvedReloadRefused
        expr: varved_config_reload_refused == 1
        labels: {severity: warning}
        annotations:
          summary: "varved {{ $labels.instance }} refused its config file, and runs with the one before"

      - alert: VarvedTaskDied
        expr: increase(varved_task_restarts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A background task of varved {{ $labels.instance }} has died and been started again. Its log has the cause"
