apiVersion: v1
kind: Namespace
metadata:
  name: cistern
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits a critical pod outside kube-system only under a quota.
apiVersion: v1
kind: ResourceQuota
metadata: {name: critical-pods, namespace: cistern}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: cistern-csi, namespace: cistern}
---
# The driver reads one annotation: iam.gke.io/gcp-service-account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: cistern-csi}
rules: [{apiGroups: [""], resources: [serviceaccounts], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: cistern-csi}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cistern-csi}
subjects: [{kind: ServiceAccount, name: cistern-csi, namespace: cistern}]
