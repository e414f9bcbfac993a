{{- if has .Values.podSchedulerName .Values.schedulerNames }}
{{- fail "podSchedulerName is one of schedulerNames: Gangline cannot schedule its own first pod" }}
{{- end }}
{{- /* An upgrade with --reuse-values from an older release has no such values. */}}
{{- $history := .Values.history | default dict }}
{{- if and $history.sqliteClaim $history.postgresqlSecret }}
{{- fail "set history.sqliteClaim or history.postgresqlSecret, and not both" }}
{{- end }}
{{- if and $history.sqliteClaim (gt (int .Values.replicas) 1) }}
{{- fail "history.sqliteClaim needs replicas=1; two replicas share a history through history.postgresqlSecret" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gangline.metadata" . | nindent 2 }}
data: {{- include "gangline.files" . | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gangline.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $history.sqliteClaim }}
  # The old pod must let go of the volume before the new one can have it.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: gangline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gangline}
      annotations:
        # It is read only at start.
        checksum/device-config: {{ sha256sum .Values.deviceConfig | quote }}
    spec:
      serviceAccountName: gangline
      {{- include "gangline.pod" . | nindent 6 }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: gangline}
      containers:
      - name: gangline
        {{- include "gangline.container" . | nindent 8 }}
        # `gangline usage` reads this too, under `kubectl exec`.
        env:
        - name: GANGLINE_HISTORY
          {{- if not (dig "enabled" true $history) }}
          value: "off"
          {{- else if $history.postgresqlSecret }}
          valueFrom:
            secretKeyRef: {name: {{ quote $history.postgresqlSecret }}, key: uri}
          {{- else }}
          value: /var/lib/gangline/history.db
          {{- end }}
        ports:
        - {name: metrics, containerPort: {{ .Values.port }}}
        {{- if .Values.webhook.enabled }}
        - {name: webhook, containerPort: {{ .Values.webhook.port }}}
        {{- end }}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          timeoutSeconds: 5
          periodSeconds: 5
        resources: {{ toJson .Values.resources }}
        volumeMounts:
        - {name: config, mountPath: /etc/gangline, readOnly: true}
        - {name: scratch, mountPath: /tmp}
        - {name: history, mountPath: /var/lib/gangline}
      volumes:
      - name: config
        configMap: {name: gangline}
      - name: scratch
        emptyDir: {medium: Memory, sizeLimit: 16Mi}
      - name: history
        {{- if $history.sqliteClaim }}
        persistentVolumeClaim: {claimName: {{ quote $history.sqliteClaim }}}
        {{- else }}
        # It has no sizeLimit, since the kubelet would evict the scheduler for passing one.
        emptyDir: {}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gangline.metadata" . | nindent 2 }}
spec:
  selector: {app.kubernetes.io/name: gangline}
  ports:
  - {name: metrics, port: {{ .Values.port }}, targetPort: metrics}
  {{- if .Values.webhook.enabled }}
  - {name: webhook, port: {{ .Values.webhook.port }}, targetPort: webhook}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gangline.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gangline}
