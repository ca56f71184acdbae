# promtool's unit tests. In each, run "bad" must raise the alert and the other runs must not.
rule_files: [../../compose/generated/alerts.json]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'russet_workers{run="bad"}', values: 0x10}
      - {series: 'russet_workers{run="staffed"}', values: 2x10}
      - {series: 'russet_workers{run="empty"}', values: 0x10}
      - {series: 'russet_workers{run="ended"}', values: 0x10}
      - {series: 'russet_prompts{run="bad",state="waiting"}', values: 9x10}
      - {series: 'russet_prompts{run="staffed",state="waiting"}', values: 9x10}
      - {series: 'russet_prompts{run="empty",state="waiting"}', values: 0x10}
      - {series: 'russet_prompts{run="ended",state="waiting"}', values: 9x10}
      - {series: 'russet_run_state{run="bad",state="running"}', values: 1x10}
      - {series: 'russet_run_state{run="staffed",state="running"}', values: 1x10}
      - {series: 'russet_run_state{run="empty",state="running"}', values: 1x10}
      - {series: 'russet_run_state{run="ended",state="running"}', values: 0x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="RussetNoWorkers",run="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'russet_trainer_seconds_total{run="bad",phase="waiting"}', values: 0+58x30}
      - {series: 'russet_trainer_seconds_total{run="fed",phase="waiting"}', values: 0+30x30}
      - {series: 'russet_trainer_seconds_total{run="fed",phase="idle"}', values: 0+60x30}
      - {series: 'russet_workers{run="bad"}', values: 1x30}
      - {series: 'russet_workers{run="fed"}', values: 1x30}
      - {series: 'russet_run_state{run="bad",state="running"}', values: 1x30}
      - {series: 'russet_run_state{run="fed",state="running"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="RussetTrainerStarved",run="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'russet_run_state{run="bad",state="interrupted"}', values: 0 0 1 1 1 1}
      - {series: 'russet_run_state{run="resumed",state="interrupted"}', values: 0 0 1 0 0 0}
    alert_rule_test:
      - alertname: RussetTrainerGone
        eval_time: 5m
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations:
              summary: The trainer of bad has died. Run the same `russet train` command to resume.

  - interval: 1m
    input_series:
      - {series: 'russet_groups_total{run="bad",receipt="trained"}', values: 0+70x30}
      - {series: 'russet_groups_total{run="bad",receipt="stale"}', values: 0+15x30}
      - {series: 'russet_groups_total{run="bad",receipt="env_error"}', values: 0+15x30}
      - {series: 'russet_groups_total{run="flat",receipt="flat"}', values: 0+85x30}
      - {series: 'russet_groups_total{run="flat",receipt="stale",instance="trainer"}', values: 0+15x30}
      - {series: 'russet_groups_total{run="flat",receipt="stale",instance="exporter"}', values: 0+15x30}
      - {series: 'russet_run_state{run="bad",state="running"}', values: 1x30}
      - {series: 'russet_run_state{run="flat",state="running"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="RussetHighDropShare",run="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'russet_worker_lag_versions{run="bad",worker="stuck"}', values: 0+1x20}
      - {series: 'russet_worker_lag_versions{run="bad",worker="catching-up"}', values: 9x8 1x12}
    promql_expr_test:
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="RussetWorkerBehind",worker="stuck"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: russet_redis_memory_used_bytes, values: 80x10 90x10}
      - {series: russet_redis_memory_limit_bytes, values: 100x21}
      - {series: russet_redis_up, values: 1x21 0x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples: [{labels: '{alertname="RussetRedisNearlyFull"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="RussetRedisDown"}', value: 1}]
