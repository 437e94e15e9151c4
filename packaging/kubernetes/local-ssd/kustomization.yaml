# Puts the node's cache on GKE's ephemeral local SSD, and lets it fill that. The driver starts only on nodes that have the directory.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: cistern-csi}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cache-dir=/mnt/stateful_partition/kube-ephemeral-ssd/cistern/cache}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cache-max-size-mb=-1}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --temp-dir=/mnt/stateful_partition/kube-ephemeral-ssd/cistern/temp}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: ssd, mountPath: /mnt/stateful_partition/kube-ephemeral-ssd}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: ssd, hostPath: {path: /mnt/stateful_partition/kube-ephemeral-ssd, type: Directory}}}
