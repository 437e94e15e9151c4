# A fleet cache of nginx pods, for volumes that have fleetCache: "true". It needs the Secret cistern-fleet-tls, with
# tls.crt and tls.key for cistern-fleet.cistern.svc.cluster.local, and their authority as ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [nodes.yaml]
patches:
  - target: {kind: DaemonSet, name: cistern-csi}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--fleet-cache=https://cistern-fleet.cistern.svc.cluster.local:8443"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --fleet-cache-ca-file=/fleet/ca.crt}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: fleet, mountPath: /fleet, readOnly: true}}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: fleet, secret: {secretName: cistern-fleet-tls, items: [{key: ca.crt, path: ca.crt}]}}
