apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: seatrial
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # keeps training off the node that runs the gateway
    template:
      spec:
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: head
            image: &image seatrial:0.1.0
            envFrom: &secrets
              - secretRef: {name: seatrial}
            env: &environment
              # KubeRay copies `env`, and not `envFrom`, into the container in which a worker waits for the head.
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: seatrial, key: RAY_AUTH_TOKEN}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: SEATRIAL_HOME, value: /data/home}
              - {name: SEATRIAL_CACHE, value: /cache}
              - {name: HF_HOME, value: /data/hub}
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            lifecycle:
              # Every new head starts the service, which brings back what the registry holds. This runs in the
              # background, because it waits for workers, and they wait until the head is ready.
              postStart:
                exec:
                  command:
                    - sh
                    - -c
                    - (until seatrial up serve.host=0.0.0.0 serve.gateways=2; do sleep 5; done) >/dev/null 2>&1 &
            startupProbe:
              httpGet: &health {path: /health, port: serve}
              periodSeconds: 5
              failureThreshold: 120
            readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
            livenessProbe: {httpGet: *health, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 12}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
              - {name: cache, mountPath: /cache}
        volumes: &volumes
          - name: data
            persistentVolumeClaim: {claimName: seatrial}
          - name: cache
            emptyDir: {}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *user
          containers: # KubeRay gives these its own probes of Ray's health
            - name: worker
              image: *image
              envFrom: *secrets
              env: *environment
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
          volumes: *volumes
