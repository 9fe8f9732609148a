{{- /*
The container runtime goes on without an NRI plugin that is down. So the API server gives each pod that is to be
limited a mount beneath a file, which no runtime can make, and the plugin replaces that file with a directory.
*/}}
{{- if and .Values.plugin.enabled .Values.plugin.guard }}
{{- $apis := .Capabilities.APIVersions }}
{{- $version := "admissionregistration.k8s.io/v1" }}
{{- /* helm template knows no kinds, and gets the stable version. */}}
{{- if and ($apis.Has "v1/Pod") (not ($apis.Has (print $version "/MutatingAdmissionPolicy"))) }}
{{- $version = print $version "beta1" }}
{{- if not ($apis.Has (print $version "/MutatingAdmissionPolicy")) }}
{{- fail "this cluster does not serve MutatingAdmissionPolicy, without which an annotated pod starts unlimited while the plugin is down. Enable it, or accept that with --set plugin.guard=false. Under HAMi, Volcano or KAI, use --set plugin.enabled=false" }}
{{- end }}
{{- end }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-guard
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded # for containers that a webhook adds
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: is-not-static # the kubelet has already started a static pod
      expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
    - name: is-limited # a listed namespace's other pods may be for nodes without a GPU
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key, key.startsWith('gpuquota.local/')) ||
        request.namespace in {{ .Values.namespaces | default dict | keys | sortAlpha | toJson }} && (
          has(object.spec.resourceClaims) ||
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/'))))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.spec.?volumes.orValue([]).exists(volume, volume.name == 'gpuquota-guard') ? [] :
          (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}]) + [JSONPatch{
            op: 'add', path: '/spec/volumes/-', value: {
              'name': dyn('gpuquota-guard'),
              'downwardAPI': dyn({'items': [{'path': dyn('file'), 'fieldRef': dyn({'fieldPath': 'metadata.name'})}]})}}]
    {{- range list "containers" "initContainers" }}
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{ {{- . }}: object.spec.?{{ . }}.orValue([]).map(container, Object.spec.{{ . }}{
            name: container.name, volumeMounts: [
              Object.spec.{{ . }}.volumeMounts{name: 'gpuquota-guard', mountPath: '/.gpuquota/guard', subPath: 'file'},
              Object.spec.{{ . }}.volumeMounts{
                name: 'gpuquota-guard', mountPath: '/.gpuquota/guard/needs-the-gpuquota-plugin-on-this-node'}]})}}
    {{- end }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-guard
spec:
  policyName: {{ .Release.Name }}-guard
{{- end }}
