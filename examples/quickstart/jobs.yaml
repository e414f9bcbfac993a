# Three whole nodes, all at once or not at all.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: llama
spec:
  minMember: 3
  queue: research
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  parallelism: 3
  completions: 3
  completionMode: Indexed
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: llama
        sandbox.gangline.io/run-seconds: "10"
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - name: worker
          image: trainer
          resources:
            limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
---
# Two more nodes. One is free, but half a gang would only waste it.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: mixtral
spec:
  minMember: 2
  queue: research
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mixtral
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: mixtral
        sandbox.gangline.io/run-seconds: "6"
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - name: worker
          image: trainer
          resources:
            limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
---
# Small enough to run beside the first.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: homework
spec:
  minMember: 3
  queue: students
---
apiVersion: batch/v1
kind: Job
metadata:
  name: homework
spec:
  parallelism: 3
  completions: 3
  completionMode: Indexed
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: homework
        sandbox.gangline.io/run-seconds: "6"
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - name: worker
          image: trainer
          resources:
            limits: {cpu: 16, memory: 128Gi, nvidia.com/gpu: 2}
---
# Over its queue's cap until the homework is done.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: thesis
spec:
  minMember: 2
  queue: students
---
apiVersion: batch/v1
kind: Job
metadata:
  name: thesis
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: thesis
        sandbox.gangline.io/run-seconds: "6"
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - name: worker
          image: trainer
          resources:
            limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
---
# More than the cluster has. It is told so, and blocks nobody.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: too-big
spec:
  minMember: 5
  queue: research
---
apiVersion: batch/v1
kind: Job
metadata:
  name: too-big
spec:
  parallelism: 5
  completions: 5
  completionMode: Indexed
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: too-big
        sandbox.gangline.io/run-seconds: "6"
    spec:
      schedulerName: gangline
      restartPolicy: Never
      containers:
        - name: worker
          image: trainer
          resources:
            limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
