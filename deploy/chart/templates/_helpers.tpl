{{/* Names are fixed, as in `gangline manifests`: a cluster has one Gangline. */}}
{{- define "gangline.metadata" -}}
name: gangline
namespace: {{ .Release.Namespace | quote }}
labels: {app.kubernetes.io/name: gangline}
{{- end }}

{{/* A role and its binding. Takes the root context, the kind, the name and the rules. */}}
{{- define "gangline.grant" -}}
{{- $namespace := (index . 0).Release.Namespace }}
{{- $kind := index . 1 }}
{{- $metadata := dict "name" (index . 2) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
{{ toYaml (index . 3) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
- {kind: ServiceAccount, name: gangline, namespace: {{ quote $namespace }}}
{{- end }}

{{/* The rest is shared by the scheduler's pods and the one that checks their configuration. */}}
{{- define "gangline.files" -}}
scheduler.conf: {{ toJson .Values.schedulerConfig }}
device-config.yaml: {{ toJson .Values.deviceConfig }}
{{- end }}

{{/* It names no user: the image has one, and OpenShift admits only the ids that it picks itself. */}}
{{- define "gangline.pod" -}}
schedulerName: {{ .Values.podSchedulerName | quote }}
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if and (.Values.history | default dict).sqliteClaim (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  fsGroup: 65532
  {{- end }}
{{- end }}

{{/* It ends with the arguments, so that more can follow. */}}
{{- define "gangline.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
args:
- run
- --listen-address=:{{ .Values.port }}
- --leader-elect-resource-namespace={{ .Release.Namespace }}
{{- if .Values.schedulerConfig }}
- --scheduler-conf=/etc/gangline/scheduler.conf
{{- end }}
{{- if .Values.deviceConfig }}
- --device-config-file=/etc/gangline/device-config.yaml
{{- end }}
{{- range .Values.schedulerNames }}
- {{ print "--scheduler-name=" . | quote }}
{{- end }}
{{- with .Values.controllers }}
- --controllers={{ join "," . }}
{{- end }}
{{- if .Values.webhook.enabled }}
- --webhook-address=:{{ .Values.webhook.port }}
{{- end }}
- --history-retention={{ dig "retention" "400d" (.Values.history | default dict) }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
