# The agent on every node. Training pods use the host's network. For RoCE, see job.yaml; for SynCCL
# or the client, they mount /run/isn from the host.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: isn-agent
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: isn-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: isn-agent}
    spec:
      hostNetwork: true
      # With SYS_PTRACE and the host's cgroups, this lets it find and pace unmodified jobs.
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      tolerations:
        - {operator: Exists}
      containers:
        - name: agent
          image: isn-agent:0.2.0  # build it from the Dockerfile beside this file
          # The pods' cgroup under the kubelet's systemd driver, and under its cgroupfs driver.
          command: [isn-agent, serve, --cgroup, /kubepods.slice, --cgroup, /kubepods]
          # /run is often mounted noexec, so nothing can be preloaded from there.
          args: [--shim-folder, /var/lib/isn-agent]
          env:
            - {name: ISN_CONTROLLER, value: "isn1.example:50051,isn2.example:50051"}
            - {name: ISN_TLS, value: /etc/isn/host}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH, NET_RAW]}
          resources:
            requests: {cpu: 50m, memory: 96Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            # It also holds the list of caps, from which the next pod lifts those of a killed one.
            - {name: socket, mountPath: /run/isn}
            - {name: shim, mountPath: /var/lib/isn-agent}
            - {name: certificate, mountPath: /etc/isn/host, readOnly: true}
            # A pod has its own cgroup namespace. Only this mount gives it the host's names.
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
      volumes:
        - {name: socket, hostPath: {path: /run/isn, type: DirectoryOrCreate}}
        - {name: shim, hostPath: {path: /var/lib/isn-agent, type: DirectoryOrCreate}}
        # Each host has a certificate of its own, which one shared Secret could not give.
        - {name: certificate, hostPath: {path: /etc/isn/host, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
