apiVersion: v2
name: gangline
description: A Kubernetes scheduler for AI and HPC work
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
