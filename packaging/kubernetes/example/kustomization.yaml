# Fill in IMAGE, PROJECT, LOCATION and CLUSTER, and apply this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../driver]
# components: [../local-ssd, ../fleet]
images: [{name: cistern, newName: IMAGE}]
patches:
  - target: {kind: CSIDriver}
    patch: |-
      - {op: replace, path: /spec/tokenRequests/0/audience, value: PROJECT.svc.id.goog}
  - target: {kind: DaemonSet}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --sts-audience=identitynamespace:PROJECT.svc.id.goog:https://container.googleapis.com/v1/projects/PROJECT/locations/LOCATION/clusters/CLUSTER
  # With the fleet component, name each bucket that it is to serve.
  - target: {kind: Deployment, name: cistern-fleet}
    patch: |-
      - {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --bucket=my-bucket}
