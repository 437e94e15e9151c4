# The shipped manifests, pointed at the stand-in for the clouds on the node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../packaging/kubernetes/example]
components: [../../../packaging/kubernetes/local-ssd, ../../../packaging/kubernetes/fleet]
images:
  - {name: IMAGE, newName: localhost/cistern, newTag: old}
  - {name: cistern, newName: localhost/cistern, newTag: old}
  - {name: nginx, newName: localhost/nginx, newTag: local}
replicas: [{name: cistern-fleet, count: 1}]
patches:
  - target: {kind: DaemonSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--mount-flag=--custom-endpoint=http://10.244.0.1:9000"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--sts-url=http://10.244.0.1:9000/sts"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--iam-url=http://10.244.0.1:9000/iam"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--oauth-url=http://10.244.0.1:9000/oauth"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cache-max-size-mb=2048}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --volume-pins-mb=1200}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --volume-spool-mb=64}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --volume-memory-mb=512}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --namespace-rescued-mb=32}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: GCE_METADATA_HOST, value: "10.244.0.1:9000"}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: AWS_ENDPOINT_URL_STS, value: "http://10.244.0.1:9000/aws-sts/"}}
  - target: {kind: CSIDriver}
    patch: |-
      - {op: add, path: /spec/tokenRequests/-, value: {audience: sts.amazonaws.com}}
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/initContainers/0/args/-, value: "--custom-endpoint=http://10.244.0.1:9000"}
      - {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --bucket=my-bucket}
      - {op: remove, path: /spec/template/spec/containers/0/resources}
