apiVersion: v2
name: hotseat
description: Many language models take turns on few GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
