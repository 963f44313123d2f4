# Prometheus rules for `cmtrace serve`, with or without --by. docs/metrics.md describes them.
groups:
  - name: cmtrace
    rules:
      # The events that mean that something has run out, or broken. A series starts at its first
      # event, which increase() cannot see, so a new one counts in full. That is not so if it only
      # looks new, as its tracer was running unscraped.
      - record: instance_port_cause:cmtrace_faults:increase5m
        expr: |
          sum by (instance, event, port, cause) (
            (
              cmtrace_events_total{cause=~"accept_queue_full|syn_queue_full|conntrack_full|ports_exhausted|fd_limit|port_down|device_removed"}
              unless cmtrace_events_total offset 5m
              unless on (job, instance) (
                process_start_time_seconds < time() - 300 unless on (job, instance) up offset 5m == 1
              )
            )
            or increase(cmtrace_events_total{cause=~"accept_queue_full|syn_queue_full|conntrack_full|ports_exhausted|fd_limit|port_down|device_removed"}[5m]) > 0
          )

      - alert: ConnectsFailing
        expr: |
          sum by (instance, proto, port) (rate(cmtrace_problems_total{event="connect"}[5m])) > 0.1
          and
          sum by (instance, proto, port) (rate(cmtrace_problems_total{event="connect"}[5m]))
            / sum by (instance, proto, port) (rate(cmtrace_events_total{event="connect"}[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of connects from {{ $labels.instance }} to port {{ $labels.port }} fail or are retried.
          description: &run_why Run `cmtrace why{{ if match "^[0-9]+$" $labels.port }} --port {{ $labels.port }}{{ end }}` there.

      # Some of any server's clients leave rudely, so the share is a large one.
      - alert: ConnectionsBreaking
        expr: |
          sum by (instance, proto, port) (rate(cmtrace_problems_total{event="close"}[5m])) > 0.1
          and
          sum by (instance, proto, port) (rate(cmtrace_problems_total{event="close"}[5m]))
            / sum by (instance, proto, port) (rate(cmtrace_events_total{event="close"}[5m])) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over a quarter of the connections on port {{ $labels.port }} of {{ $labels.instance }} end badly.
          description: *run_why

      # A busy server always has a few clients that have vanished.
      - alert: ConnectionsStalled
        expr: |
          sum by (instance, port, cause) (cmtrace_stalled_connections{cause!~"close_wait|zero_window|not_reading"})
            > on (instance, port) group_left 0.1 * sum by (instance, port) (cmtrace_open_connections)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 10% of the connections on port {{ $labels.port }} of {{ $labels.instance }} are stalled ({{ $labels.cause }}).
          description: *run_why

      # A shut window is also how a slow reader holds its sender back, so it takes more and longer.
      - alert: ReadersStuck
        expr: |
          sum by (instance, port, cause) (cmtrace_stalled_connections{cause=~"zero_window|not_reading"})
            > on (instance, port) group_left 0.25 * sum by (instance, port) (cmtrace_open_connections)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Over a quarter of the connections on port {{ $labels.port }} of {{ $labels.instance }} wait for an application to read.
          description: *run_why

      # A pool may keep some closed sockets for good. A leak grows.
      - alert: SocketsLeaking
        expr: |
          cmtrace_stalled_connections{cause="close_wait"} >= 10
          and cmtrace_stalled_connections > cmtrace_stalled_connections offset 15m
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Sockets in CLOSE_WAIT pile up on port {{ $labels.port }} of {{ $labels.instance }}.
          description: *run_why

      - alert: ListenQueueNearlyFull
        expr: cmtrace_accept_queue_ratio > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The accept queue of port {{ $labels.port }} on {{ $labels.instance }} stays over 80% full.
          description: *run_why

      - alert: ListenQueueOverflow
        expr: |
          sum by (instance, port, cause) (
            instance_port_cause:cmtrace_faults:increase5m{event="reject", cause=~"accept_queue_full|syn_queue_full"}
          )
        labels:
          severity: warning
        annotations:
          summary: Port {{ $labels.port }} on {{ $labels.instance }} turns connections away.
          description: &run_explain Run `cmtrace explain {{ $labels.cause }}`.

      - alert: ConntrackFull
        expr: sum by (instance, cause) (instance_port_cause:cmtrace_faults:increase5m{cause="conntrack_full"})
        labels:
          severity: critical
        annotations:
          summary: The connection tracking table of {{ $labels.instance }} is full, so it drops new connections.
          description: *run_explain

      - alert: PortsExhausted
        expr: sum by (instance, port, cause) (instance_port_cause:cmtrace_faults:increase5m{cause="ports_exhausted"})
        labels:
          severity: warning
        annotations:
          summary: A process on {{ $labels.instance }} found no free local port.
          description: *run_explain

      - alert: DescriptorsExhausted
        expr: sum by (instance, port, cause) (instance_port_cause:cmtrace_faults:increase5m{cause="fd_limit"})
        labels:
          severity: warning
        annotations:
          summary: The server on port {{ $labels.port }} of {{ $labels.instance }} has no file descriptor left.
          description: *run_explain

      - alert: RdmaPortLost
        expr: sum by (instance, cause) (instance_port_cause:cmtrace_faults:increase5m{cause=~"port_down|device_removed"})
        labels:
          severity: warning
        annotations:
          summary: RDMA connections on {{ $labels.instance }} failed as their port or device went away.
          description: *run_explain

      # A busy kernel skips a probe now and then, which hardly changes a count.
      - alert: TracerLosingEvents
        expr: |
          increase(cmtrace_lost_events_total[10m]) > 0
          or increase(cmtrace_untracked_total[10m]) > 0
          or (
            increase(cmtrace_missed_probes_total[10m]) > 10
              > on (job, instance) group_left 0.01 * sum by (job, instance) (increase(cmtrace_events_total[10m]))
          )
        labels:
          severity: info
        annotations:
          summary: cmtrace on {{ $labels.instance }} misses events, so its counts are too low.
          description: Its log says what ran short, and the remedy. For lost events, raise --buffer-size or filter more.

      # A target is a tracer if its job says so, or if it has answered as one in the last day.
      - alert: TracerDown
        expr: |
          up{job=~".*cmtrace.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(cmtrace_info[1d]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: cmtrace on {{ $labels.instance }} has not answered for five minutes.
          description: Read its log, and run `cmtrace doctor` there.
