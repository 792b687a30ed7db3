# Untested. Build an image with `pip install '.[postgres,s3]'`, and make the secret `seatrial` with:
#   RAY_AUTH_TOKEN, SEATRIAL_API_KEY, SEATRIAL_ADMIN_KEY, SEATRIAL_REGISTRY (postgresql://...),
#   SEATRIAL_ARTIFACTS (s3://...), AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# Then start the service: ray job submit -- seatrial up serve.host=0.0.0.0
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
        containers:
          - name: head
            image: &image seatrial:0.1.0
            envFrom: &secrets
              - secretRef: {name: seatrial}
            env: &environment
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              envFrom: *secrets
              env: *environment
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
