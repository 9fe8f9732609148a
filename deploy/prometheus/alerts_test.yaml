# Each alert has a series that must raise it, beside one that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'gpuquota_refusals_total{quota="rising",instance="n",ledger="/r"}', values: 0x25 2x15}
      - {series: 'gpuquota_refusals_total{quota="stillborn",instance="n",ledger="/s"}', values: _x25 2x15}
      - {series: 'gpuquota_refusals_total{quota="long-ago"}', values: 2x40}
      - {series: 'gpuquota_driver_failures_total{quota="squeezed"}', values: 0x25 1x15}
      - {series: 'gpuquota_driver_failures_total{quota="well"}', values: 0x40}
      - {series: 'gpuquota_memory_used_bytes{quota="full"}', values: 99x40}
      - {series: 'gpuquota_memory_limit_bytes{quota="full"}', values: 100x40}
      - {series: 'gpuquota_memory_used_bytes{quota="preallocated"}', values: 92x40}
      - {series: 'gpuquota_memory_limit_bytes{quota="preallocated"}', values: 100x40}
      - {series: 'gpuquota_memory_excess_bytes{quota="over",namespace="team",pod="train",container="main"}', values: 1048576x40}
      - {series: 'gpuquota_memory_excess_bytes{quota="within"}', values: 0x40}
      - {series: 'gpuquota_wait_seconds_total{quota="waiting"}', values: 0+45x40}
      - {series: 'gpuquota_wait_seconds_total{quota="free"}', values: 0+6x40}
      - {series: 'gpuquota_card_memory_committed_bytes{gpu="0"}', values: 120x40}
      - {series: 'gpuquota_card_memory_size_bytes{gpu="0"}', values: 100x40}
      - {series: 'gpuquota_card_memory_committed_bytes{gpu="1"}', values: 100x40}
      - {series: 'gpuquota_card_memory_size_bytes{gpu="1"}', values: 100x40}
      - {series: 'gpuquota_card_memory_unmetered_bytes{gpu="0"}', values: 1073741824x40}
      - {series: 'gpuquota_card_memory_unmetered_bytes{gpu="1"}', values: 4194304x40}
      - {series: 'gpuquota_driver_up{instance="blind"}', values: 0x40}
      - {series: 'gpuquota_unreadable_ledgers{instance="blind"}', values: 1x40}
      - {series: 'gpuquota_driver_up{instance="seeing"}', values: 1x40}
      - {series: 'gpuquota_unreadable_ledgers{instance="seeing"}', values: 0x40}
    alert_rule_test:
      - alertname: GpuQuotaRefusing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, quota: rising, instance: "n", ledger: /r}
            exp_annotations:
              summary: Quota rising was refused GPU memory
              description: "On n, run: gpuquota explain /r"
          - exp_labels: {severity: warning, quota: stillborn, instance: "n", ledger: /s}
            exp_annotations:
              summary: Quota stillborn was refused GPU memory
              description: "On n, run: gpuquota explain /s"
      - {alertname: GpuQuotaRefusing, eval_time: 39m, exp_alerts: []}
      - alertname: GpuFullWithinQuota
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, quota: squeezed}
            exp_annotations:
              summary: The driver had no memory for quota squeezed, which was within its limit
      - {alertname: GpuQuotaNearlyFull, eval_time: 10m, exp_alerts: []}
      - alertname: GpuQuotaNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, quota: full}
            exp_annotations: {summary: Quota full is 99% full}
      - alertname: GpuQuotaWouldRefuse
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, quota: over, namespace: team, pod: train, container: main}
            exp_annotations:
              summary: Quota over (pod team/train, container main) only warns, and needs 1MiB more
      - alertname: GpuQuotaThrottled
        eval_time: 39m
        exp_alerts:
          - exp_labels: {severity: info, quota: waiting}
            exp_annotations: {summary: Quota waiting spends most of its time waiting for its compute share}
      - alertname: GpuOvercommitted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: "0"}
            exp_annotations: {summary: The limits on GPU 0 add up to more than the card}
      - alertname: GpuUnmeteredProcess
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: "0"}
            exp_annotations: {summary: Processes outside every quota hold 1GiB on GPU 0}
      - alertname: GpuQuotaExporterBlind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: blind}
            exp_annotations:
              summary: The exporter cannot read the driver or some ledgers; gpuquota top says which
