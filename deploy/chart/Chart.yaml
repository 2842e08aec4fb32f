apiVersion: v2
name: trialflow
description: Sandboxed trials for agentic reinforcement learning, with a pod for each sandbox
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: '>=1.30.0-0'
