# Four pods share two cards, and a fifth waits: gangline plan examples/gpu-sharing.yaml
apiVersion: v1
kind: Node
metadata:
  name: a10
  annotations:
    # HAMi's device plugin writes this, and advertises each card's slots as nvidia.com/gpu.
    hami.io/node-nvidia-register: >-
      [{"id": "GPU-0", "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A10", "health": true},
      {"id": "GPU-1", "index": 1, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A10", "health": true}]
status:
  allocatable: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "20"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: embed}
spec:
  replicas: 3
  selector: {matchLabels: {app: embed}}
  template:
    metadata: {labels: {app: embed}}
    spec:
      schedulerName: gangline
      containers:
        - name: server
          image: example.com/embed
          resources:
            limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 6000, nvidia.com/gpucores: 25}
---
apiVersion: v1
kind: Pod
metadata: {name: notebook}
spec:
  schedulerName: gangline
  containers:
    - name: jupyter
      image: example.com/notebook
      resources:
        limits: {nvidia.com/gpu: 1, nvidia.com/gpumem-percentage: 75}
---
apiVersion: v1
kind: Pod
metadata: {name: tune}
spec:
  schedulerName: gangline
  containers:
    - name: train
      image: example.com/tune
      resources:
        limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 12000}
