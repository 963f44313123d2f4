# A series starts at its first event, which increase() cannot see. The `unless` clauses catch it.
groups:
  - name: cmtrace
    rules:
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
          description: Run `cmtrace why --port {{ $labels.port }}` there.

      - alert: ListenQueueOverflow
        expr: |
          sum by (instance, port, cause) (
            increase(cmtrace_events_total{event="reject", cause=~"accept_queue_full|syn_queue_full"}[5m]) > 0
            or
            (
              cmtrace_events_total{event="reject", cause=~"accept_queue_full|syn_queue_full"}
              unless cmtrace_events_total offset 5m
            )
          )
        labels:
          severity: warning
        annotations:
          summary: Port {{ $labels.port }} on {{ $labels.instance }} turns connections away.
          description: Run `cmtrace explain {{ $labels.cause }}`.

      - alert: TracerLosingEvents
        expr: |
          increase(cmtrace_lost_events_total[10m]) > 0
          or increase(cmtrace_untracked_total[10m]) > 0
          or increase(cmtrace_missed_probes_total[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: cmtrace on {{ $labels.instance }} misses events, so its counts are too low.
          description: Its log says what ran short, and the remedy. For lost events, raise --buffer-size or filter more.
