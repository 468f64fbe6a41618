# What a training pod adds to have its RoCE steered. It gets its GPUs and NICs as it does now.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      restartPolicy: Never
      containers:
        - name: train
          image: your-training-image
          env:
            - {name: LD_PRELOAD, value: /var/lib/isn-agent/libisn_verbs.so}
            - name: ISN_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}
          volumeMounts:
            - {name: isn, mountPath: /var/lib/isn-agent, readOnly: true}
      volumes:
        # On a node with no agent the folder is empty: the loader warns, and the job runs on ECMP.
        - {name: isn, hostPath: {path: /var/lib/isn-agent, type: DirectoryOrCreate}}
