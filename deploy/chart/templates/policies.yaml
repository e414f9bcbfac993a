{{- /* The file holds JSON, and the names go inside its strings. */ -}}
{{- if .Values.admissionPolicies }}
{{- $names := .Values.schedulerNames | toJson | toJson | trimAll "\"" }}
{{ .Files.Get "files/policies.yaml" | replace `[\"SCHEDULER_NAMES\"]` $names }}
{{- end }}
