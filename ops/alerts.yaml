# Prometheus alert rules. Give each installation a scrape job of its own, named so that it starts with "pgsluice".
# Several processes can report the same backlog, hence `max`. docs/runbook.md has a section for each alert.
groups:
  - name: pgsluice
    rules:
      - alert: PgsluiceNoLeader
        # A process that is down exports nothing, so its `up` stands in for it.
        expr: max by (job) (pgsluice_leader or 0 * up{job=~"pgsluice.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pgsluice process leads, so writes wait. Run `pgsluice doctor`.

      - alert: PgsluiceNotReady
        expr: pgsluice_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its database or its queue. Its /readyz says why."

      - alert: PgsluiceBacklogOld
        expr: |
          max by (job, lane, destination) (
            (pgsluice_queue_oldest_age_seconds{lane="row"} > 60 or pgsluice_queue_oldest_age_seconds > 900)
            unless pgsluice_queue_paused == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.destination }} have waited {{ $value | humanizeDuration }}."

      - alert: PgsluiceDestinationHeld
        expr: max by (job, destination) (pgsluice_queue_held) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Writes to {{ $labels.destination }} are held. `pgsluice status` says why."

      - alert: PgsluicePauseForgotten
        expr: max by (job, destination) (pgsluice_queue_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.destination }} have been paused for an hour."

      - alert: PgsluiceQueueFilling
        # One destination's bulk writes are refused from 56% of the limit.
        expr: max by (job) (pgsluice_queue_used_bytes / pgsluice_queue_limit_bytes) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The queue is {{ $value | humanizePercentage }} full, and will soon refuse producers."

      - alert: PgsluiceWritesFailing
        # The table's size, since a counter's first increment is invisible to increase().
        expr: max by (job) (pgsluice_failed_writes - min_over_time(pgsluice_failed_writes[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} writes have failed in 15 minutes. Run `pgsluice failed list`."

      - alert: PgsluiceQueueLostWrites
        expr: max by (job) (pgsluice_queue_losses) > 0
        labels: {severity: critical}
        annotations:
          summary: The queue or the database has lost writes. Run `pgsluice losses list`.
