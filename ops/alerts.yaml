# Prometheus alert rules. Give each installation a scrape job of its own, named so that it starts with "pgsluice".
# Several processes can report the same backlog, hence `max`. Put the address of your copy of the docs before each
# runbook_url.
groups:
  - name: pgsluice
    rules:
      - alert: PgsluiceNoLeader
        # A process that is down exports nothing, so its `up` stands in for it. A target that has vanished has no `up`
        # either, so a job is remembered for a day, and with none at all `absent` fires.
        expr: |
          max by (job) (pgsluice_leader or 0 * up{job=~"pgsluice.*"} or 0 * max by (job) (max_over_time(pgsluice_leader[1d]))) == 0
          or absent(up{job=~"pgsluice.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pgsluice process leads, so writes wait. Run `pgsluice doctor`.
          runbook_url: docs/runbook.md#no-process-leads

      - alert: PgsluiceNotReady
        expr: pgsluice_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its database or its queue. Its /readyz says why."
          runbook_url: docs/runbook.md#the-database-is-down

      - alert: PgsluiceCannotConnect
        # Its open connections still work, so it is ready, but it could not replace one.
        expr: pgsluice_database_readable == 0 and pgsluice_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot open a connection to its database. Its password may have expired."
          runbook_url: docs/runbook.md#the-database-is-down

      - alert: PgsluiceBacklogOld
        expr: |
          max by (job, lane, destination) (
            (pgsluice_queue_oldest_age_seconds{lane="row"} > 60 or pgsluice_queue_oldest_age_seconds > 900)
            unless pgsluice_queue_paused == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.destination }} have waited {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#the-backlog-grows

      - alert: PgsluiceDestinationHeld
        # A busy table can always have some write aside, so those have a rule of their own.
        expr: max by (job, destination) (pgsluice_queue_held unless pgsluice_aside_rows > 0) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Writes to {{ $labels.destination }} are held. `pgsluice status` says why."
          runbook_url: docs/runbook.md#a-destination-is-held

      - alert: PgsluiceRowLocked
        expr: max by (job, destination) (pgsluice_aside_oldest_age_seconds unless pgsluice_queue_paused == 1) > 60
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.destination }} have been aside for {{ $value | humanizeDuration }}. `pgsluice status` says why."
          runbook_url: docs/runbook.md#a-row-is-locked

      - alert: PgsluicePauseForgotten
        expr: max by (job, destination) (pgsluice_queue_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.destination }} have been paused for an hour."
          runbook_url: docs/runbook.md#a-destination-is-held

      - alert: PgsluiceQueueFilling
        # One destination's bulk writes are refused from 56% of the limit.
        expr: max by (job) (pgsluice_queue_used_bytes / pgsluice_queue_limit_bytes) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The queue is {{ $value | humanizePercentage }} full, and will soon refuse producers."
          runbook_url: docs/runbook.md#the-queue-is-full

      - alert: PgsluiceWritesFailing
        # It lasts until they are retried or discarded.
        expr: max by (job, destination) (pgsluice_failed_writes_by_destination) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} writes to {{ $labels.destination }} have failed. Run `pgsluice failed list`."
          runbook_url: docs/runbook.md#failed-writes

      - alert: PgsluiceQueueLostWrites
        expr: max by (job) (pgsluice_queue_losses) > 0
        labels: {severity: critical}
        annotations:
          summary: The queue or the database has lost writes. Run `pgsluice losses list`.
          runbook_url: docs/runbook.md#a-server-has-lost-writes
