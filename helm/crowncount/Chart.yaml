apiVersion: v2
name: crowncount
description: Finds, names and counts tree crowns in drone imagery
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
