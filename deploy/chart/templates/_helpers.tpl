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
