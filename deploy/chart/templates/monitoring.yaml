{{- $metadata := dict "name" "gangline" "namespace" .Release.Namespace "labels" .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gangline}
  endpoints:
  # HAMi's gauges have namespace and pod labels of their own.
  - {port: metrics, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gangline-grafana
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict) .Values.monitoring.labels (dict "grafana_dashboard" "1") | toJson }}
data:
  gangline.json: {{ .Files.Get "files/grafana.json" | toJson }}
{{- end }}
