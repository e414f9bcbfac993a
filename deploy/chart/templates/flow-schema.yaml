{{- /* Keeps renewals of the Lease from queueing behind binds and other workloads' requests. */ -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: gangline-leader-election}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount: {name: gangline, namespace: {{ .Release.Namespace | quote }}}
    resourceRules:
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      namespaces: [{{ .Release.Namespace | quote }}]
      verbs: ["*"]
