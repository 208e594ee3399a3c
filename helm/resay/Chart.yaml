apiVersion: v2
name: resay
description: A queue and a cache in front of LLM providers
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
