apiVersion: v2
name: culvert
description: Offers the GPUs of a cluster's nodes to pods that have none
type: application
version: 0.1.0
appVersion: 0.1.0
