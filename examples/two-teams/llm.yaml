# One gang of three whole nodes, within the quota of research. It needs no PodGroup.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llm
  annotations: {scheduling.volcano.sh/queue-name: research}
spec:
  # With the podFailurePolicy below, an eviction restarts the set and spends no retry.
  failurePolicy:
    rules:
      - name: evicted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      template:
        spec:
          parallelism: 3
          completions: 3
          completionMode: Indexed
          podFailurePolicy:
            rules: [{action: FailJob, onPodConditions: [{type: DisruptionTarget}]}]
          template:
            metadata:
              labels: {app: llm}
              annotations: {sandbox.gangline.io/run-seconds: "3"}
            spec:
              schedulerName: gangline
              restartPolicy: Never
              containers:
                - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 8}}}
