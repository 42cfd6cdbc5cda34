apiVersion: v2
name: natter
description: Durable LLM agents for many people, on NATS
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
