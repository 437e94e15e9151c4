# A training pod with Cistern as a sidecar. This example has not been run on a cluster.
# No image is published: build one that holds the binary and CA certificates.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  serviceAccountName: trainer # needs roles/storage.objectViewer on the bucket
  restartPolicy: Never
  initContainers:
    - name: cistern
      image: cistern
      restartPolicy: Always # a sidecar: it starts before the job and stops after it
      command: [cistern, mount, --foreground, --profile=aiml-training, --cache-dir=/cache, --prometheus-port=9920]
      args: [-o, "ro,allow_other", my-bucket, /shared/data]
      securityContext:
        privileged: true # for /dev/fuse, bidirectional propagation and passthrough
      startupProbe:
        httpGet: {path: /healthz, port: 9920}
        periodSeconds: 1
        failureThreshold: 60
      volumeMounts:
        - {name: shared, mountPath: /shared, mountPropagation: Bidirectional}
        - {name: cache, mountPath: /cache}
  containers:
    - name: job
      image: my-training-image
      command: [python, train.py, --data, /shared/data]
      volumeMounts:
        - {name: shared, mountPath: /shared, mountPropagation: HostToContainer}
  volumes:
    - name: shared
      emptyDir: {}
    - name: cache # on the node's local SSD, so that it outlives the pod and its neighbours share it
      hostPath: {path: /mnt/disks/ssd0/cistern, type: DirectoryOrCreate}
