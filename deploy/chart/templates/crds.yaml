{{- /* Not in crds/, which Helm never upgrades. A CRD that is someone else's is left alone. */}}
{{- if .Values.crds }}
{{- range (.Files.Get "files/crds.yaml" | fromYaml).crds }}
{{- $present := lookup .apiVersion .kind "" .metadata.name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $present }}
{{- if or (not $present) (and (eq $release $.Release.Name) (eq $namespace $.Release.Namespace)) }}
---
{{ merge . (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
