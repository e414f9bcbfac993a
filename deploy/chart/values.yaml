image:
  repository: gangline
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Pods with one of these as their schedulerName are Gangline's. Its controllers use the first.
schedulerNames: [gangline]
# Any of mpijob, job, cronjob, jobflow, podgroup and queue, or all. Each brings its own rights.
controllers: []
# The text of a scheduler configuration, in Volcano's format. A change needs no restart.
# An upgrade checks it, deviceConfig and extraArgs before it changes anything.
schedulerConfig: ""
# The text of HAMi's device-config.yaml.
deviceConfig: ""
# More arguments for `gangline run`.
extraArgs: []

# Create the CRDs that the cluster lacks. They are never removed.
crds: true
# Install the ValidatingAdmissionPolicies that keep tenants within their queues.
admissionPolicies: true

webhook:
  enabled: false
  # Also take over the default scheduler's GPU pods, as HAMi's webhook does.
  routeGpuPods: false
  # With Fail, what the webhook cannot check is refused, as while Gangline is down.
  failurePolicy: Ignore
  port: 9443

# What each job did, for `gangline history` and `gangline usage`. With neither of the last two
# values, each pod keeps a SQLite file of its own, WHICH IS LOST WITH THAT POD, as in an upgrade.
history:
  enabled: true
  # A job is forgotten this long after it has ended. "0" keeps all.
  retention: 400d
  # A PersistentVolumeClaim for the SQLite file, which then survives the pod. Needs replicas: 1.
  sqliteClaim: ""
  # A Secret whose key `uri` is a postgresql:// URL. All replicas write there, and it survives them.
  postgresqlSecret: ""

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # For all three, to match your selectors.
  labels: {}

# The metrics name every tenant's jobs, so a NetworkPolicy keeps other pods from Gangline's ports.
networkPolicy:
  # true, false, or auto, with which a new install gets one and an upgrade keeps what it has.
  # `helm template` and Argo CD cannot tell the two apart, so there auto means false.
  enabled: auto
  # These namespaces may read the metrics, and so may Gangline's own.
  scrapers: [monitoring, prometheus, openshift-monitoring, openshift-user-workload-monitoring]

# Gangline's own pods.
replicas: 2
port: 8080
podSchedulerName: default-scheduler
priorityClassName: system-cluster-critical
# Up to two forks of the scheduler answer users' questions, so a memory limit must leave them room.
resources:
  requests: {cpu: "1", memory: 1Gi}
nodeSelector: {}
tolerations: []
