apiVersion: v2
name: gpuquota
description: GPU memory quotas, compute shares, reservations and priorities for annotated pods, and their metrics
version: 0.1.0
appVersion: 0.1.0
