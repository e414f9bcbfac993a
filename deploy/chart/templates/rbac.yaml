{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gangline.metadata" . | nindent 2 }}
{{ include "gangline.grant" (list . "ClusterRole" "gangline" $rules.scheduler) }}
{{ include "gangline.grant" (list . "Role" "gangline" $rules.lease) }}
{{- $wanted := list }}
{{- range $name, $each := omit $rules "scheduler" "lease" }}
{{- if or (has $name $.Values.controllers) (has "all" $.Values.controllers) }}
{{- $wanted = concat $wanted $each }}
{{- end }}
{{- end }}
{{- if $wanted }}
{{ include "gangline.grant" (list . "ClusterRole" "gangline-controllers" (uniq $wanted)) }}
{{- end }}
{{- range (.Files.Get "files/user-roles.yaml" | fromYaml).roles }}
---
{{ toYaml . }}
{{- end }}
