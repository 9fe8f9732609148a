apiVersion: v2
name: gpuquota
description: GPU memory quotas, compute shares, reservations and priorities for annotated pods, and their metrics
version: 0.2.0
appVersion: 0.2.0
