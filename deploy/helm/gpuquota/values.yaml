image:
  repository: "" # required: where you pushed the image of gpuquota.Dockerfile
  tag: "" # the chart's appVersion by default
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For both DaemonSets. By default, the nodes that NVIDIA's GPU Operator, Node Feature Discovery or HAMi label.
nodeSelector: {}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: gpu, operator: In, values: ["on"]}]
tolerations:
  - operator: Exists

# What each namespace's pods get without an annotation, and the most that they may ask for.
# "*" is for annotated pods in the namespaces that are not listed.
namespaces: {}
#  research:
#    default: {memory: 4G}
#    max: {memory: 20G, compute: 50, priority: normal}
#  "*":
#    max: {priority: normal}

plugin:
  enabled: true # limits annotated pods; HAMi, Volcano and KAI do not need it
  guard: true # such a pod fails to start where the plugin is not running
  installDir: /var/lib/gpuquota # on the node; it must allow programs to run
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}

exporter:
  enabled: true
  port: 9395
  runtimeClassName: "" # NVIDIA's, if it is not the default; the metrics of whole cards need it
  schedulerDirs: [/usr/local/vgpu, /tmp/vgpu] # the node's directories of HAMi, Volcano and KAI
  hamiNames: false # beside HAMi's monitor, the hami_* metrics would count each container twice
  hostPID: true # finds unmetered processes, and the pods of HAMi's DRA driver
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
alerts:
  enabled: false
  labels: {}
  disabled: [GpuUnmeteredProcess] # it fires on every node where some pod is not under gpuquota

dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"} # of a ConfigMap, for Grafana's sidecar
