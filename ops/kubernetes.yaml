# A leader and a standby. They elect the leader through the database, so the pods are alike.
# Name your own image below. Then, with PGSLUICE_DATABASE_URL and PGSLUICE_QUEUE_URL in the file pgsluice.env:
#   kubectl create secret generic pgsluice --from-env-file=pgsluice.env
#   kubectl apply --filename ops/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgsluice
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: pgsluice}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pgsluice}
    spec:
      # The service takes up to 20 s to finish the batches in flight.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      # Otherwise a Service named pgsluice would add PGSLUICE_ variables of its own.
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: pgsluice}
      containers:
        - name: pgsluice
          image: pgsluice:0.3.0 # Build ops/Dockerfile, push it to your registry, and name it here.
          args: [serve]
          envFrom:
            - secretRef: {name: pgsluice}
          env:
            # The probes come from outside the pod.
            - {name: PGSLUICE_METRICS_ADDRESS, value: "0.0.0.0:9737"}
          ports:
            - {name: metrics, containerPort: 9737}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgsluice
spec:
  maxUnavailable: 1
  # During a database outage neither pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: pgsluice}
