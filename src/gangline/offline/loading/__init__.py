"""Turns files into the cluster that applying them would give.

It fills in what the API server would: names, UIDs and ages, requests from limits, and what a
pod takes from its PriorityClass and RuntimeClass. It then plays the controllers' part: it adds the
pods that a workload lacks, makes their claims, and binds volumes. It never removes a pod.
"""
