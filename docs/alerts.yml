# Prometheus alert rules for the figures at /metrics. Name this file under `rule_files`.
groups:
  - name: seatrial
    rules:
      - alert: SeatrialNameIsDown
        expr: max by (name) (seatrial_live) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No submission of {{ $labels.name }} has a healthy replica."}
      - alert: SeatrialRequestsFail
        expr: >
          sum by (name) (rate(seatrial_requests_total{traffic="live", status=~"5.."}[5m]))
          / sum by (name) (rate(seatrial_requests_total{traffic="live"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests for {{ $labels.name }} fail."}
      - alert: SeatrialIsOverloaded
        expr: >
          sum by (name) (rate(seatrial_requests_total{traffic="live", status="429"}[5m]))
          / sum by (name) (rate(seatrial_requests_total{traffic="live"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of the requests for {{ $labels.name }} find no room: add replicas."}
      - alert: SeatrialSubmissionIsFlagged
        expr: seatrial_flagged == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.submission }} is flagged: `seatrial status` says why."}
      - alert: SeatrialSubmissionWasDeactivated
        expr: >
          seatrial_status{status="inactive"} == 1
          and ignoring (status) seatrial_status{status="deployed"} offset 10m == 1
        labels: {severity: info}
        annotations: {summary: "{{ $labels.submission }} has left service: `seatrial status` says why."}
      - alert: SeatrialPipelineIsStuck
        expr: seatrial_status{status="pending"} == 1
        for: 2h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.submission }} has been pending for two hours."}
