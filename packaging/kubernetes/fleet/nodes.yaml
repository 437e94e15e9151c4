# Its name has an address for each pod that is ready.
apiVersion: v1
kind: Service
metadata: {name: cistern-fleet, namespace: cistern}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: cistern-fleet}
  ports: [{name: https, port: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cistern-fleet, namespace: cistern}
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: cistern-fleet}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cistern-fleet}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 101, runAsGroup: 101, fsGroup: 101, runAsNonRoot: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: cistern-fleet}
      initContainers:
        - name: configure
          image: cistern
          command: [/bin/cistern, fleet, config]
          # A patch must add --bucket=NAME for each bucket that the fleet is to serve.
          args:
            - --listen=8443
            - --dir=/fleet
            - --max-size-mb=18000
            - --tls-cert-file=/tls/tls.crt
            - --tls-key-file=/tls/tls.key
            - --output=/fleet/nginx.conf
          volumeMounts: [{name: fleet, mountPath: /fleet}]
      containers:
        - name: nginx
          image: nginx:stable
          command: [nginx, -e, stderr, -c, /fleet/nginx.conf, -g, "daemon off; error_log stderr;"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 512Mi, ephemeral-storage: 20Gi}
          ports: [{name: https, containerPort: 8443}]
          readinessProbe:
            httpGet: {path: /_cistern/status, port: https, scheme: HTTPS}
            periodSeconds: 2
          volumeMounts:
            - {name: fleet, mountPath: /fleet}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: fleet, emptyDir: {}}
        - {name: tls, secret: {secretName: cistern-fleet-tls}}
