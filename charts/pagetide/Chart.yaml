apiVersion: v2
name: pagetide
description: The operator that turns an LLMService into autoscaled model servers
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0"
