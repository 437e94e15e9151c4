apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.cistern-fs.github.io
spec:
  attachRequired: false
  volumeLifecycleModes: [Persistent, Ephemeral]
  # Without this, a pod's author could write another service account's name into the attributes.
  podInfoOnMount: true
  requiresRepublish: true
  tokenRequests: [{audience: PROJECT.svc.id.goog}]
