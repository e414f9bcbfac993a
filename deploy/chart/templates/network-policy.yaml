{{- /*
An upgrade adds none by itself, as that could cut off a Prometheus that scrapes today. `helm template`
and Argo CD call every upgrade an install, and are known by not seeing the cluster.
*/}}
{{- $values := .Values.networkPolicy | default dict }}
{{- $mode := dig "enabled" "auto" $values | toString }}
{{- $present := lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace "gangline" }}
{{- $new := and .Release.IsInstall (lookup "v1" "Namespace" "" "kube-system") }}
{{- if or (eq $mode "true") (and (eq $mode "auto") (or $new $present)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gangline.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gangline}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: metrics}]
    from:
    - namespaceSelector:
        matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ prepend (dig "scrapers" list $values) .Release.Namespace | uniq | toJson }}
  {{- if .Values.webhook.enabled }}
  # No selector matches the API server.
  - ports: [{port: webhook}]
  {{- end }}
{{- end }}
