# Three runners that form their own etcd cluster. Set the image, and see docs/release.md for the secret.
apiVersion: v1
kind: Service
metadata:
  name: shardjob
spec:
  clusterIP: None
  publishNotReadyAddresses: true # no member is ready before it has reached the others
  selector: {app: shardjob}
  ports:
    - {name: peer, port: 2380}
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardjob
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: shardjob}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardjob
spec:
  serviceName: shardjob
  replicas: 3
  podManagementPolicy: Parallel # a new cluster forms once all members are running
  selector:
    matchLabels: {app: shardjob}
  template:
    metadata:
      labels: {app: shardjob}
    spec:
      terminationGracePeriodSeconds: 30 # the drain timeout plus 10 s; raise it above your longest at_most_once run
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set SHARDJOB_ variables
      securityContext: {runAsNonRoot: true, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: shardjob}}}
      containers:
        - name: shardjob
          image: shardjob:latest
          args:
            - run
            - /etc/shardjob/jobs.yaml
            - --listen=:8080
            - --peers=shardjob-0=shardjob-0.shardjob,shardjob-1=shardjob-1.shardjob,shardjob-2=shardjob-2.shardjob
          env:
            - {name: SHARDJOB_MEMBER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SHARDJOB_CLUSTER_SECRET, valueFrom: {secretKeyRef: {name: shardjob, key: cluster-secret}}}
            - {name: SHARDJOB_HTTP_TOKEN, valueFrom: {secretKeyRef: {name: shardjob, key: http-token}}}
          ports:
            - {name: peer, containerPort: 2380}
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: jobs, mountPath: /etc/shardjob}
            - {name: data, mountPath: /var/lib/shardjob}
      volumes:
        - {name: jobs, configMap: {name: shardjob-jobs}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 8Gi}} # twice etcd's quota, for defragmentation, and the logs
