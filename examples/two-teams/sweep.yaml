# Four agents of a parameter sweep, each scheduled by itself. One fits the students' quota, and
# three borrow.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sweep
  annotations: {scheduling.volcano.sh/queue-name: students}
spec:
  replicas: 4
  selector: {matchLabels: {app: sweep}}
  template:
    metadata: {labels: {app: sweep}}
    spec:
      schedulerName: gangline
      containers:
        - {name: main, image: agent, resources: {limits: {nvidia.com/gpu: 8}}}
