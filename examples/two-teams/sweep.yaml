# Four separate runs. One fits the students' quota, and three borrow.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  annotations: {scheduling.volcano.sh/queue-name: students}
spec:
  parallelism: 4
  completions: 4
  # An evicted run is made again, and does not count as a failure.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 8}}}
