{{- /*
A running pod ignores a bad configuration, but no pod could start with it afterwards. So an upgrade
first has the new image read the new files and flags, and changes nothing if that fails. With no
replica ready there is nothing to protect, and the cluster may be unable to run the check.
*/}}
{{- $live := lookup "apps/v1" "Deployment" .Release.Namespace "gangline" }}
{{- if and (or .Values.schedulerConfig .Values.deviceConfig .Values.extraArgs) (or (not $live) (dig "status" "readyReplicas" 0 $live)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gangline-check
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{- include "gangline.files" . | nindent 2 }}
---
apiVersion: v1
kind: Pod
metadata:
  name: gangline-check
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "gangline.pod" . | nindent 2 }}
  containers:
  - name: check
    {{- include "gangline.container" . | nindent 4 }}
    - --check
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
    - {name: config, mountPath: /etc/gangline, readOnly: true}
  volumes:
  - name: config
    configMap: {name: gangline-check}
{{- end }}
