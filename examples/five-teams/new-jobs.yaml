apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata: {name: llm}
spec: {minMember: 2, queue: pretrain}
---
apiVersion: v1
kind: Pod
metadata: {name: llm-0, annotations: {scheduling.k8s.io/group-name: llm}}
spec:
  schedulerName: gangline
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: llm-1, annotations: {scheduling.k8s.io/group-name: llm}}
spec:
  schedulerName: gangline
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: thesis, annotations: {scheduling.volcano.sh/queue-name: interns}}
spec:
  schedulerName: gangline
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: demo, annotations: {scheduling.volcano.sh/queue-name: interns}}
spec:
  schedulerName: gangline
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  containers: [{name: main, image: worker, resources: {limits: {nvidia.com/gpu: 8}}}]
