apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [storage.yaml, cluster.yaml, ingress.yaml]
secretGenerator:
  - name: seatrial
    envs: [secrets.env]
    options: {disableNameSuffixHash: true} # Kustomize would not rename it inside a RayCluster
