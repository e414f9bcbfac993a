# Two teams share 32 GPUs. Each may borrow what the other leaves idle.
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: research}
spec:
  deserved: {nvidia.com/gpu: 24}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: students}
spec:
  deserved: {nvidia.com/gpu: 8}
