{{- /*
Nothing here may lock a cluster out. Every hook fails open unless the admin says otherwise, and none
sees kube-system or Gangline's namespace. Gangline fills in the Secret and each caBundle.
*/}}
{{- define "gangline.hook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: {{ (first .).Values.webhook.failurePolicy | default "Ignore" }}
timeoutSeconds: 5
clientConfig:
  service:
    name: gangline
    namespace: {{ (first .).Release.Namespace | quote }}
    port: {{ (first .).Values.webhook.port }}
    path: {{ if eq ((first .).Values.webhook.failurePolicy | default "") "Fail" }}/strict{{ end }}{{ last . }}
namespaceSelector:
  matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: [kube-system, {{ (first .).Release.Namespace | quote }}]
{{- end }}

{{- /* Continues the namespaceSelector above, with HAMi's label for opting out. */}}
{{- define "gangline.gpuPods" }}
  - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
objectSelector:
  matchExpressions:
  - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
rules:
- {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
{{- end }}

{{- define "gangline.asksForADevice" }}
matchConditions:
- name: asks-for-a-device
  expression: >-
    (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : []))
    .exists(c, has(c.resources) && has(c.resources.limits)
    && c.resources.limits.exists(name, name.contains('/')))
{{- end }}

{{- /* Takes the start of the annotation's key. */}}
{{- define "gangline.annotatedPods" -}}
rules:
- {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
matchConditions:
- name: has-the-annotation
  expression: >-
    has(object.metadata.annotations) && object.metadata.annotations.exists(key, key.startsWith('{{ . }}'))
{{- end }}

{{- define "gangline.notOurOwn" -}}
- name: not-from-gangline
  expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gangline'
{{- end }}

{{- if and .Values.webhook.routeGpuPods (not .Values.webhook.enabled) }}
{{- fail "webhook.routeGpuPods needs webhook.enabled" }}
{{- end }}
{{- if .Values.webhook.enabled }}
apiVersion: v1
kind: Secret
metadata: {name: gangline-webhook, namespace: {{ .Release.Namespace | quote }}}
{{- $verbs := list "get" "patch" }}
{{- $secret := dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (list "gangline-webhook") "verbs" $verbs }}
{{ include "gangline.grant" (list . "Role" "gangline-webhook" (list $secret)) }}
{{- $hooks := dict "apiGroups" (list "admissionregistration.k8s.io") "resourceNames" (list "gangline") "verbs" $verbs }}
{{- $_ := set $hooks "resources" (list "validatingwebhookconfigurations" "mutatingwebhookconfigurations") }}
{{ include "gangline.grant" (list . "ClusterRole" "gangline-webhook" (list $hooks)) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gangline}
webhooks:
- name: jobs.gangline.io
  {{- include "gangline.hook" (list . "/validate") | nindent 2 }}
  rules:
  - {apiGroups: [batch.volcano.sh], apiVersions: [v1alpha1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
  - {apiGroups: [flow.volcano.sh], apiVersions: [v1alpha1], resources: [jobflows, jobtemplates], operations: [CREATE, UPDATE]}
  - {apiGroups: [kubeflow.org], apiVersions: [v2beta1], resources: [mpijobs], operations: [CREATE, UPDATE]}
  - {apiGroups: [scheduling.volcano.sh], apiVersions: [v1beta1], resources: [queues], operations: [CREATE, UPDATE, DELETE]}
  - {apiGroups: [scheduling.volcano.sh], apiVersions: [v1beta1], resources: [podgroups], operations: [CREATE]}
  - {apiGroups: [topology.volcano.sh], apiVersions: [v1alpha1], resources: [hypernodes], operations: [CREATE, UPDATE]}
  matchConditions:
  {{- include "gangline.notOurOwn" . | nindent 2 }}
- name: gpus.gangline.io
  {{- include "gangline.hook" (list . "/validate") | nindent 2 }}
  {{- include "gangline.gpuPods" . | indent 2 }}
  {{- include "gangline.asksForADevice" . | indent 2 }}
  {{- include "gangline.notOurOwn" . | nindent 2 }}
- name: budgets.gangline.io
  {{- include "gangline.hook" (list . "/validate") | nindent 2 }}
  {{- include "gangline.annotatedPods" "volcano.sh/jdb-" | nindent 2 }}
  {{- include "gangline.notOurOwn" . | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gangline}
webhooks:
- name: defaults.gangline.io
  {{- include "gangline.hook" (list . "/default") | nindent 2 }}
  rules:
  - {apiGroups: [batch.volcano.sh], apiVersions: [v1alpha1], resources: [jobs], operations: [CREATE]}
  - {apiGroups: [scheduling.volcano.sh], apiVersions: [v1beta1], resources: [queues, podgroups], operations: [CREATE]}
  matchConditions:
  {{- include "gangline.notOurOwn" . | nindent 2 }}
- name: gate.gangline.io
  {{- include "gangline.hook" (list . "/default") | nindent 2 }}
  {{- include "gangline.annotatedPods" "scheduling.volcano.sh/queue-allocation-gate" | nindent 2 }}
{{- if .Values.webhook.routeGpuPods }}
- name: route.gangline.io
  {{- include "gangline.hook" (list . "/route") | nindent 2 }}
  {{- include "gangline.gpuPods" . | indent 2 }}
  {{- /* With overwriteEnv, the pods that ask for no card are edited too. */}}
  {{- if not (regexMatch "(?i)overwriteEnv\\W+(true|yes|on)\\b" .Values.deviceConfig) }}
  {{- include "gangline.asksForADevice" . | indent 2 }}
  {{- end }}
{{- end }}
{{- end }}
