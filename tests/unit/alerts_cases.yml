# For `promtool test rules`.
rule_files: [../../deploy/alerts.yml]
tests:
  - name: failing connects, an overflow and lost events
    interval: 1m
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

  - name: each fault fires its own alert, and no other
    interval: 1m
    input_series:
      # A pod's name changes as it restarts, and no one series has enough failures.
      - series: cmtrace_problems_total{instance="pods", proto="tcp", port="other", event="connect", pod="a"}
        values: 0+4x60
      - series: cmtrace_problems_total{instance="pods", proto="tcp", port="other", event="connect", pod="b"}
        values: 0+4x60
      - series: cmtrace_events_total{instance="pods", proto="tcp", port="other", event="connect"}
        values: 0+8x60
      - series: cmtrace_problems_total{instance="resets", proto="tcp", port="80", event="close"}
        values: 0+30x60
      - series: cmtrace_events_total{instance="resets", proto="tcp", port="80", event="close"}
        values: 0+60x60
      - series: cmtrace_stalled_connections{instance="mtu", port="80", cause="mtu_black_hole"}
        values: 3x60
      - series: cmtrace_open_connections{instance="mtu", port="80", state="ESTABLISHED"}
        values: 20x60
      - series: cmtrace_stalled_connections{instance="reader", port="80", cause="zero_window"}
        values: 2x60
      - series: cmtrace_open_connections{instance="reader", port="80", state="ESTABLISHED"}
        values: 4x60
      - series: cmtrace_stalled_connections{instance="leak", port="80", cause="close_wait"}
        values: 5+1x60
      - series: cmtrace_open_connections{instance="leak", port="80", state="CLOSE_WAIT"}
        values: 5+1x60
      - series: cmtrace_accept_queue_ratio{instance="queue", port="80"}
        values: 0.9x60
      # A series that is new, one that grows, and one of a tracer that has just started.
      - series: cmtrace_events_total{job="j", instance="conntrack", event="reject", cause="conntrack_full"}
        values: _x57 1x3
      - series: process_start_time_seconds{job="j", instance="conntrack"}
        values: 0x60
      - series: up{job="j", instance="conntrack"}
        values: 1x60
      - series: cmtrace_events_total{instance="ports", port="80", event="connect", cause="ports_exhausted"}
        values: 1x57 2x2
      - series: cmtrace_events_total{job="j", instance="files", port="80", event="accept", cause="fd_limit"}
        values: _x58 9x2
      - series: process_start_time_seconds{job="j", instance="files"}
        values: _x58 3450x2
      - series: cmtrace_events_total{instance="cable", port="4420", event="close", cause="port_down"}
        values: _x58 8x2
      - series: cmtrace_missed_probes_total{instance="skips"}
        values: 0+20x60
      - series: cmtrace_events_total{instance="skips", event="accept"}
        values: 0+100x60
      - series: up{job="nodes", instance="died"}
        values: 1x30 0x29
      - series: cmtrace_info{job="nodes", instance="died"}
        values: 1x30 stale
      - series: up{job="monitoring/cmtrace", instance="never started"}
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ConnectsFailing", instance="pods"}', value: 1}
          - {labels: '{alertname="ConnectionsBreaking", instance="resets"}', value: 1}
          - {labels: '{alertname="ConnectionsStalled", instance="mtu"}', value: 1}
          - {labels: '{alertname="ReadersStuck", instance="reader"}', value: 1}
          - {labels: '{alertname="SocketsLeaking", instance="leak"}', value: 1}
          - {labels: '{alertname="ListenQueueNearlyFull", instance="queue"}', value: 1}
          - {labels: '{alertname="ConntrackFull", instance="conntrack"}', value: 1}
          - {labels: '{alertname="PortsExhausted", instance="ports"}', value: 1}
          - {labels: '{alertname="DescriptorsExhausted", instance="files"}', value: 1}
          - {labels: '{alertname="RdmaPortLost", instance="cable"}', value: 1}
          - {labels: '{alertname="TracerLosingEvents", instance="skips"}', value: 1}
          - {labels: '{alertname="TracerDown", instance="died"}', value: 1}
          - {labels: '{alertname="TracerDown", instance="never started"}', value: 1}
    alert_rule_test:
      - alertname: ConnectsFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: pods, proto: tcp, port: other, severity: warning}
            exp_annotations:
              summary: Over 5% of connects from pods to port other fail or are retried.
              description: Run `cmtrace why` there.
      - alertname: ListenQueueNearlyFull
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: queue, port: "80", severity: warning}
            exp_annotations:
              summary: The accept queue of port 80 on queue stays over 80% full.
              description: Run `cmtrace why --port 80` there.

  - name: nothing fires in a healthy hour
    interval: 1m
    input_series:
      # Health checks, each of which ends in a harmless reset.
      - series: cmtrace_events_total{instance="checked", proto="tcp", port="80", event="close", outcome="failed", cause="peer_reset"}
        values: 0+600x60
      # A lone refused connect, and then a burst as a server restarts.
      - series: cmtrace_problems_total{instance="lone", proto="tcp", port="80", event="connect"}
        values: _x10 1x20 500x29
      - series: cmtrace_events_total{instance="lone", proto="tcp", port="80", event="connect"}
        values: _x10 1x20 500x29
      # A scan of closed ports.
      - series: cmtrace_problems_total{instance="scanned", proto="tcp", port="other", event="reject"}
        values: 0+9000x60
      - series: cmtrace_events_total{instance="scanned", proto="tcp", port="other", event="reject"}
        values: 0+9000x60
      # A public server, with clients that leave rudely, vanish or pause.
      - series: cmtrace_problems_total{instance="public", proto="tcp", port="443", event="close"}
        values: 0+600x60
      - series: cmtrace_events_total{instance="public", proto="tcp", port="443", event="close"}
        values: 0+6000x60
      - series: cmtrace_stalled_connections{instance="public", port="443", cause="no_ack"}
        values: 20x60
      - series: cmtrace_stalled_connections{instance="public", port="443", cause="zero_window"}
        values: 150x60
      - series: cmtrace_open_connections{instance="public", port="443", state="ESTABLISHED"}
        values: 1000x60
      - series: cmtrace_accept_queue_ratio{instance="public", port="443"}
        values: 0x10 1x2 0x46
      - series: cmtrace_missed_probes_total{instance="public"}
        values: 0+5x60
      # A download that is paused for ten minutes, and a pool that keeps its closed sockets.
      - series: cmtrace_stalled_connections{instance="quiet", port="80", cause="zero_window"}
        values: 1x10 stale
      - series: cmtrace_open_connections{instance="quiet", port="80", state="ESTABLISHED"}
        values: 1x60
      - series: cmtrace_stalled_connections{instance="quiet", port="5432", cause="close_wait"}
        values: 32+4x4 50x55
      - series: cmtrace_open_connections{instance="quiet", port="5432", state="CLOSE_WAIT"}
        values: 32+4x4 50x55
      # A tracer restarts, long after an overflow and a loss.
      - series: up{job="cmtrace", instance="restarted"}
        values: 1x19 0x1 1x38
      - series: process_start_time_seconds{job="cmtrace", instance="restarted"}
        values: -9000x19 stale _ 1300x38
      - series: cmtrace_events_total{job="cmtrace", instance="restarted", event="reject", cause="accept_queue_full"}
        values: 7x19 stale
      - series: cmtrace_lost_events_total{job="cmtrace", instance="restarted"}
        values: 9x19 stale _ 0x38
      # Scrapes fail for a while, so an old series is missing five minutes before.
      - series: up{job="cmtrace", instance="unscraped"}
        values: 1x19 0x2 1x37
      - series: process_start_time_seconds{job="cmtrace", instance="unscraped"}
        values: -9000x19 stale _x2 -9000x37
      - series: cmtrace_events_total{job="cmtrace", instance="unscraped", event="reject", cause="conntrack_full"}
        values: 7x19 stale _x2 7x37
      - series: up{job="node", instance="no tracer"}
        values: 0x60
    promql_expr_test:
      - expr: last_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 60m
        exp_samples: []
