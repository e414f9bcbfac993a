groups:
- name: gangline
  rules:
  - alert: GanglineHasNoLeader
    expr: absent(gangline_leading == 1)
    for: 2m
    labels: {severity: critical}
    annotations: {summary: No replica is scheduling. Running pods are not affected.}
  - alert: GanglineNotReady
    expr: gangline_ready == 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: A replica has not loaded the cluster. Its /readyz says what is missing.}
  - alert: GanglineInternalErrors
    expr: sum(increase(gangline_internal_errors_total[15m])) > 0
    labels: {severity: warning}
    annotations: {summary: Gangline met a bug. Its log has the traceback.}
  - alert: GanglineBindsFail
    expr: sum(rate(gangline_bind_errors_total[5m])) > 0.1 * sum(rate(gangline_binds_total[5m]))
    for: 15m
    labels: {severity: warning}
    annotations: {summary: Many binds are refused or get no answer.}
  - alert: GanglineWritesPileUp
    expr: max by (lane) (min_over_time(gangline_queued_writes[10m])) > 1000
    labels: {severity: warning}
    annotations: {summary: "The API server is not keeping up with {{ $labels.lane }} writes."}
  - alert: GanglineReleasesGangs
    expr: sum(increase(gangline_gangs_released_total[1h])) > 3
    labels: {severity: warning}
    annotations: {summary: Gangs are repeatedly left partly bound. See their GangReleased Events.}
  - alert: GanglinePodsCannotStart
    expr: max by (queue, reason) (gangline_waiting_pods{reason=~"Invalid|Unsupported|QueueMissing|QueueBroken|NeverFits"}) > 0
    for: 1h
    labels: {severity: info}
    annotations: {summary: "Pods in queue {{ $labels.queue }} need someone to act: {{ $labels.reason }}."}
  - alert: GanglineHistoryIsNotWritten
    expr: gangline_history_up == 0 or increase(gangline_history_dropped_records_total[1h]) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "A replica cannot write its history, and its log says why. Scheduling goes on."}
