# Runners on an existing etcd. Set the image and SHARDJOB_ENDPOINTS, and see docs/release.md for the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardjob
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: shardjob}
  template:
    metadata:
      labels: {app: shardjob}
    spec:
      terminationGracePeriodSeconds: 30 # the drain timeout plus 10 s; raise it above your longest at_most_once run
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set SHARDJOB_ variables
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: shardjob
          image: shardjob:latest
          args: [run, /etc/shardjob/jobs.yaml, "--listen=:8080"]
          env:
            - {name: SHARDJOB_ENDPOINTS, value: "etcd:2379"}
            - {name: SHARDJOB_HOST_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SHARDJOB_HTTP_TOKEN, valueFrom: {secretKeyRef: {name: shardjob, key: http-token}}}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: jobs, mountPath: /etc/shardjob}
            - {name: data, mountPath: /var/lib/shardjob}
      volumes:
        - {name: jobs, configMap: {name: shardjob-jobs}}
        - {name: data, emptyDir: {}}
