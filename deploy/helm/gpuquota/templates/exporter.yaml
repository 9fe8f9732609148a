{{- if .Values.exporter.enabled }}
{{- $component := list . "exporter" }}
{{- $exporter := .Values.exporter }}
{{- $dirs := concat (list "/run/gpuquota" "/var/log/pods") ($exporter.schedulerDirs | default list) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuquota.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuquota.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuquota.selector" $component | nindent 8 }}
      {{- if not .Values.serviceMonitor.enabled }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $exporter.port | quote }}
      {{- end }}
    spec:
      {{- include "gpuquota.pod" . | nindent 6 }}
      hostPID: {{ $exporter.hostPID }}
      {{- with $exporter.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      containers:
        - name: exporter
          {{- include "gpuquota.image" . | nindent 10 }}
          args:
            - metrics
            - --listen=0.0.0.0:{{ $exporter.port }}
            {{- range $exporter.schedulerDirs }}
            - {{ print "--dir=" . | quote }}
            {{- end }}
            {{- if $exporter.hamiNames }}
            - --hami-names
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUQUOTA_NODE_DIR, value: /run/gpuquota/node}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all} # NVIDIA's runtime adds NVML
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: {{ $exporter.port }}}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson $exporter.resources }}
          {{- include "gpuquota.securityContext" (ternary (list "SYS_PTRACE") list $exporter.hostPID) | nindent 10 }}
          volumeMounts:
            {{- range $index, $dir := $dirs }}
            - {name: dir-{{ $index }}, mountPath: {{ quote $dir }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $index, $dir := $dirs }}
        - name: dir-{{ $index }}
          hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuquota.metadata" $component | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "gpuquota.selector" $component | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $exporter.port }}, targetPort: metrics}
{{- end }}
