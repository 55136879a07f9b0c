# Two replicas that share out the tables. Set the image and the config, and then:
#
#   kubectl create secret generic varved --from-literal VARVED_HTTP__TOKEN=... \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: varved
  labels:
    app.kubernetes.io/name: varved
data:
  varved.toml: |
    # A store that every replica reaches. The pods keep nothing of their own.
    warehouse = "s3://my-lake/cdc"
    # For each replica. Change the container's memory with it.
    memory = "1GiB"

    [kafka]
    brokers = "kafka:9092"
    # Keep it with one replica too: during a rollout there are two.
    replicas = true

    [[table]]
    topic_pattern = 'shop\.public\..*'
---
# Where the cloud gives roles to pods, give this account one, and leave the store's keys out of the Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: varved
  labels:
    app.kubernetes.io/name: varved
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: varved
  labels:
    app.kubernetes.io/name: varved
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: varved
  template:
    metadata:
      labels:
        app.kubernetes.io/name: varved
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8480"
    spec:
      serviceAccountName: varved
      # The last commits may take 25 s.
      terminationGracePeriodSeconds: 40
      # Links would add VARVED_* variables, which is where overrides of the config live.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: varved
      containers:
        - name: varved
          # Push the image to your registry, and name it here.
          image: varved:0.1.0
          env:
            - name: VARVED_LOG_FORMAT
              value: json
            - name: AWS_REGION
              value: us-east-1
          # The status page's token, the store's keys, and whatever the config reads as ${NAME}.
          envFrom:
            - secretRef:
                name: varved
          ports:
            - name: http
              containerPort: 8480
          # Not /readyz: a restart does not end an outage of Kafka.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          # The config's `memory` and a quarter.
          resources:
            requests:
              cpu: "1"
              memory: 1280Mi
            limits:
              memory: 1280Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # The folder: with a subPath, changes to the ConfigMap never arrive.
            - name: config
              mountPath: /etc/varved
              readOnly: true
            - name: spill
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: varved
        # Sorts and queries spill here. On the node's disk, since a tmpfs would count as memory.
        - name: spill
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: varved
  labels:
    app.kubernetes.io/name: varved
spec:
  selector:
    app.kubernetes.io/name: varved
  ports:
    - name: http
      port: 8480
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: varved
  labels:
    app.kubernetes.io/name: varved
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: varved
