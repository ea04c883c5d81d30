# Built from packaging/container/Containerfile.
image:
  repository: culvert
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# An existing Secret with the files key.pem and tokens from `culvert token --state DIR create NAME`.
# Running servers follow changes to it.
secretName: culvert-state

# The server's config file. A change replaces the pods, as updateStrategy says.
tenants: |
  [default]

port: 7117
metricsPort: 9464 # also answers the probes

# The GPUs that each server takes from its node. A node with fewer runs none.
gpus: 1
# Uses the simulated driver, takes no GPU and ignores gpuNodeSelector.
sim: false
# Host memory that lets clients hold more than the GPUs do, such as 80Gi. Add it to the pod's memory below.
swap: ""
# More options for `culvert serve`, such as [--warm, "2"].
extraArgs: []

# A server runs only where there is a GPU. In a cluster with other nodes too, name the GPU nodes, or the
# others get pods that stay pending and hold up updates. NVIDIA's GPU Operator sets
# nvidia.com/gpu.present: "true"; its plain device plugin sets no label.
gpuNodeSelector: {}
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
runtimeClassName: "" # "nvidia", where that is not the default runtime
priorityClassName: ""

# Each busy client thread takes a core here, and clients' pinned memory counts against any limit.
resources:
  requests:
    cpu: "1"
    memory: 1Gi

# Lets the server match its workers with the processes that NVML shows, where the driver reports the
# node's process ids. The baseline Pod Security Standard forbids it.
hostPID: false

# How long a pod that is replaced waits for its clients. Those that remain lose the GPU.
terminationGracePeriodSeconds: 3600
updateStrategy:
  type: RollingUpdate

podAnnotations: {}
