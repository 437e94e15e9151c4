apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cistern-csi, namespace: cistern}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cistern-csi}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cistern-csi}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "19920"}
    spec:
      serviceAccountName: cistern-csi
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      # Mounts run in the node's namespaces, so that they outlive this pod.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: plugin
          image: cistern
          command: [/bin/cistern-csi]
          args:
            - --node-name=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          ports: [{name: metrics, containerPort: 19920}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          volumeMounts:
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: run, mountPath: /run/cistern}
            - {name: data, mountPath: /var/lib/cistern}
      volumes:
        - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
        - {name: run, hostPath: {path: /run/cistern, type: DirectoryOrCreate}}
        - {name: data, hostPath: {path: /var/lib/cistern, type: DirectoryOrCreate}}
