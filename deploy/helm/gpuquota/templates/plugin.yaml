{{- if .Values.plugin.enabled }}
{{- $component := list . "plugin" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuquota.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuquota.selector" $component | nindent 6 }}
  # The old pod serves until the new one has accepted its settings and waits to take over.
  minReadySeconds: 5
  updateStrategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "gpuquota.selector" $component | nindent 8 }}
    spec:
      {{- include "gpuquota.pod" . | nindent 6 }}
      priorityClassName: {{ .Values.plugin.priorityClassName | quote }}
      containers:
        - name: plugin
          {{- include "gpuquota.image" . | nindent 10 }}
          command: [gpuquota-nri]
          args:
            - {{ printf "--install-dir=%s" .Values.plugin.installDir | quote }}
            - {{ printf "--namespaces=%s" (toJson .Values.namespaces) | quote }}
          resources: {{ toJson .Values.plugin.resources }}
          {{- include "gpuquota.securityContext" list | nindent 10 }}
          volumeMounts:
            - {name: nri, mountPath: /var/run/nri}
            - {name: run, mountPath: /run/gpuquota}
            - {name: install, mountPath: {{ .Values.plugin.installDir | quote }}}
      volumes:
        - name: nri
          hostPath: {path: /var/run/nri, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/gpuquota, type: DirectoryOrCreate}
        - name: install
          hostPath: {path: {{ .Values.plugin.installDir | quote }}, type: DirectoryOrCreate}
{{- end }}
