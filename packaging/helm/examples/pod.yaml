# A pod with an unmodified image, on any node, that uses a GPU of the release "culvert" in the
# namespace "culvert". It meets the restricted Pod Security Standard. First store a tenant's token:
#
#   kubectl create secret generic culvert-token --from-file=token=alice.token
apiVersion: v1
kind: Pod
metadata:
  name: gpu-client
spec:
  restartPolicy: Never
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: culvert
      image: culvert:0.1.0
      command: [cp, -R, /opt/culvert/bin, /opt/culvert/lib, /opt/culvert/libexec, /client]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: culvert, mountPath: /client}
  containers:
    - name: program
      image: pytorch/pytorch
      command: [/opt/culvert/bin/culvert, run, --]
      args: [python, -c, "import torch; print(torch.ones(8, device='cuda').sum())"]
      env:
        - {name: CULVERT_SERVER, value: "tls://culvert-servers.culvert.svc:7117"}
        - {name: CULVERT_TOKEN_FILE, value: /etc/culvert/token}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void} # should it land on a GPU's node
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: culvert, mountPath: /opt/culvert, readOnly: true}
        - {name: token, mountPath: /etc/culvert, readOnly: true}
  volumes:
    - name: culvert
      emptyDir: {}
    - name: token
      secret: {secretName: culvert-token}
