{{/* These two take the root context and a component's name. */}}
{{- define "gpuquota.selector" -}}
app.kubernetes.io/name: gpuquota
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpuquota.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuquota.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{- define "gpuquota.image" -}}
image: {{ required "set image.repository to where you pushed gpuquota's image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "gpuquota.pod" -}}
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* Takes the capabilities to add. The node's files belong to root. */}}
{{- define "gpuquota.securityContext" -}}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ toJson . }}}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
