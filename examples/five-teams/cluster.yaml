# Five teams on two GPU models, as docs/queues.md describes them.
apiVersion: v1
kind: Node
metadata: {name: h100-0, labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: h100-1, labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: h100-2, labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: h100-3, labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: a100-0, labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: a100-1, labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: a100-2, labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: v1
kind: Node
metadata: {name: a100-3, labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
status: {allocatable: {cpu: 128, memory: 1Ti, pods: 110, nvidia.com/gpu: 8}}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: pretrain
  annotations:
    gangline.io/pool-quotas: |
      {"NVIDIA-H100-80GB-HBM3": {"deserved": {"nvidia.com/gpu": 16}}}
spec: {weight: 1}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: vision
  annotations:
    gangline.io/pool-quotas: |
      {"NVIDIA-H100-80GB-HBM3": {"deserved": {"nvidia.com/gpu": 8}, "capability": {"nvidia.com/gpu": 16}},
       "NVIDIA-A100-SXM4-80GB": {"deserved": {"nvidia.com/gpu": 8}}}
spec: {weight: 1}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: speech
  annotations:
    gangline.io/pool-quotas: |
      {"NVIDIA-A100-SXM4-80GB": {"deserved": {"nvidia.com/gpu": 8}}}
spec: {weight: 1}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: serving
  annotations:
    gangline.io/pool-quotas: |
      {"NVIDIA-H100-80GB-HBM3": {"deserved": {"nvidia.com/gpu": 8}, "guarantee": {"nvidia.com/gpu": 8}}}
spec: {weight: 1}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: interns
  annotations:
    gangline.io/pool-quotas: |
      {"NVIDIA-H100-80GB-HBM3": {"capability": {"nvidia.com/gpu": 0}},
       "NVIDIA-A100-SXM4-80GB": {"deserved": {"nvidia.com/gpu": 16}}}
spec: {weight: 1}
---
apiVersion: v1
kind: Pod
metadata: {name: vision-h100-0, annotations: {scheduling.volcano.sh/queue-name: vision}}
spec:
  schedulerName: gangline
  nodeName: h100-0
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: vision-h100-1, annotations: {scheduling.volcano.sh/queue-name: vision}}
spec:
  schedulerName: gangline
  nodeName: h100-1
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: speech-h100-2, annotations: {scheduling.volcano.sh/queue-name: speech}}
spec:
  schedulerName: gangline
  nodeName: h100-2
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: serving-h100-3, annotations: {scheduling.volcano.sh/queue-name: serving}}
spec:
  schedulerName: gangline
  nodeName: h100-3
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: vision-a100-0, annotations: {scheduling.volcano.sh/queue-name: vision}}
spec:
  schedulerName: gangline
  nodeName: a100-0
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: speech-a100-1, annotations: {scheduling.volcano.sh/queue-name: speech}}
spec:
  schedulerName: gangline
  nodeName: a100-1
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: interns-a100-2, annotations: {scheduling.volcano.sh/queue-name: interns}}
spec:
  schedulerName: gangline
  nodeName: a100-2
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
