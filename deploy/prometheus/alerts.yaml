# Alerts on the figures of `gpuquota metrics`. Test them with: promtool test rules alerts_test.yaml
groups:
  - name: gpuquota
    rules:
      - alert: GpuQuotaRefusing
        # A job that dies before its first scrape has a counter that never rises, hence the second half.
        expr: >
          increase(gpuquota_refusals_total[10m]) > 0
          or (gpuquota_refusals_total > 0 unless gpuquota_refusals_total offset 10m)
        labels:
          severity: warning
        annotations:
          summary: >-
            Quota {{ $labels.quota }}
            {{- with $labels.pod }} (pod {{ $labels.namespace }}/{{ . }}, container {{ $labels.container }}){{ end }}
            was refused GPU memory
          description: "On {{ $labels.instance }}, run: gpuquota explain {{ $labels.ledger }}"

      - alert: GpuQuotaNearlyFull
        # Frameworks that preallocate sit at about 0.9.
        expr: gpuquota_memory_used_bytes / gpuquota_memory_limit_bytes > 0.97
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            Quota {{ $labels.quota }}
            {{- with $labels.pod }} (pod {{ $labels.namespace }}/{{ . }}, container {{ $labels.container }}){{ end }}
            is {{ $value | humanizePercentage }} full

      - alert: GpuQuotaWouldRefuse
        expr: gpuquota_memory_excess_bytes > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            Quota {{ $labels.quota }}
            {{- with $labels.pod }} (pod {{ $labels.namespace }}/{{ . }}, container {{ $labels.container }}){{ end }}
            only warns, and needs {{ $value | humanize1024 }}B more

      - alert: GpuFullWithinQuota
        expr: >
          increase(gpuquota_driver_failures_total[10m]) > 0
          or (gpuquota_driver_failures_total > 0 unless gpuquota_driver_failures_total offset 10m)
        labels:
          severity: critical
        annotations:
          summary: >-
            The driver had no memory for quota {{ $labels.quota }}
            {{- with $labels.pod }} (pod {{ $labels.namespace }}/{{ . }}, container {{ $labels.container }}){{ end }},
            which was within its limit

      - alert: GpuQuotaThrottled
        expr: rate(gpuquota_wait_seconds_total[5m]) > 0.5
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            Quota {{ $labels.quota }}
            {{- with $labels.pod }} (pod {{ $labels.namespace }}/{{ . }}, container {{ $labels.container }}){{ end }}
            spends most of its time waiting for its compute share

      - alert: GpuOvercommitted
        expr: gpuquota_card_memory_committed_bytes > gpuquota_card_memory_size_bytes
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The limits on GPU {{ $labels.gpu }} add up to more than the card

      - alert: GpuUnmeteredProcess
        expr: gpuquota_card_memory_unmetered_bytes > 256 * 1024 * 1024
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Processes outside every quota hold {{ $value | humanize1024 }}B on GPU {{ $labels.gpu }}

      - alert: GpuQuotaExporterBlind
        expr: gpuquota_driver_up == 0 or gpuquota_unreadable_ledgers > 0 or gpuquota_truncated_tenants > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The exporter cannot read the driver or some ledgers; gpuquota top says which
