# For `promtool test rules`.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: cmtrace_events_total{instance="a", proto="tcp", port="80", event="connect", outcome="ok"}
        values: 0+600x20
      - series: cmtrace_events_total{instance="a", proto="tcp", port="80", event="connect", outcome="failed"}
        values: 0+60x20
      - series: cmtrace_events_total{instance="b", proto="tcp", port="80", event="connect", outcome="ok"}
        values: 0+6000x20
      - series: cmtrace_events_total{instance="b", proto="tcp", port="80", event="connect", outcome="failed"}
        values: 0+60x20
      - series: cmtrace_problems_total{instance="a", proto="tcp", port="80", event="connect"}
        values: 0+60x20
      - series: cmtrace_problems_total{instance="b", proto="tcp", port="80", event="connect"}
        values: 0+60x20
      # Each of its connects falls back from IPv6, so half fail and none is a problem.
      - series: cmtrace_events_total{instance="c", proto="tcp", port="80", event="connect", outcome="ok"}
        values: 0+600x20
      - series: cmtrace_events_total{instance="c", proto="tcp", port="80", event="connect", outcome="failed"}
        values: 0+600x20
      - series: cmtrace_events_total{instance="b", port="80", event="reject", cause="accept_queue_full"}
        values: _x9 3+0x11
      - series: cmtrace_lost_events_total{instance="a"}
        values: 0+0x9 7+0x10
      - series: cmtrace_lost_events_total{instance="b"}
        values: 0+0x20
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ConnectsFailing", instance="a"}', value: 1}
          - {labels: '{alertname="ListenQueueOverflow", instance="b"}', value: 1}
          - {labels: '{alertname="TracerLosingEvents", instance="a"}', value: 1}
      - expr: ALERTS{alertname="ListenQueueOverflow"}
        eval_time: 19m
        exp_samples: []
