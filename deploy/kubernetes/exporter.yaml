# The exporter on every node that is labelled gpu=on. It only reads, and claims no GPU and needs no API.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuquota
  labels:
    pod-security.kubernetes.io/enforce: privileged # the only level that admits hostPath and hostPID
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuquota-exporter
  namespace: gpuquota
  labels:
    app.kubernetes.io/name: gpuquota-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuquota-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuquota-exporter
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9395"
    spec:
      nodeSelector:
        gpu: "on"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      hostPID: true # to tell which processes no quota counts
      containers:
        - name: exporter
          image: registry.example.com/gpuquota-exporter:0.2.0
          args:
            - metrics
            - --listen
            - 0.0.0.0:9395
            - --dir
            - /usr/local/vgpu # under KAI, containers/ may belong to a pod's user
            - --hami-names
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NVIDIA_VISIBLE_DEVICES # NVIDIA's runtime adds NVML, for the figures of whole cards
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
          ports:
            - name: metrics
              containerPort: 9395
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 256Mi
          securityContext:
            runAsUser: 0 # the kubelet may keep /var/log/pods to root
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE] # to read other processes' maps
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: vgpu
              mountPath: /usr/local/vgpu
              readOnly: true
            - name: pod-logs
              mountPath: /var/log/pods
              readOnly: true
      volumes:
        - name: vgpu
          hostPath:
            path: /usr/local/vgpu
            type: DirectoryOrCreate
        - name: pod-logs # its folders' names give the pods' names
          hostPath:
            path: /var/log/pods
            type: Directory
---
apiVersion: v1
kind: Service
metadata:
  name: gpuquota-exporter
  namespace: gpuquota
  labels:
    app.kubernetes.io/name: gpuquota-exporter
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: gpuquota-exporter
  ports:
    - name: metrics
      port: 9395
      targetPort: metrics
