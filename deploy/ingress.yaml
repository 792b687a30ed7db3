# Only the endpoint is exposed. Ray's job API runs any command, so it stays inside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: seatrial
spec:
  selector: {ray.io/cluster: seatrial, ray.io/node-type: head} # KubeRay's own labels
  ports:
    - {name: http, port: 80, targetPort: serve}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: seatrial
  annotations: # for a controller built on nginx; give another the same limits in its own words
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "900"
spec:
  tls:
    - {hosts: [seatrial.example.com], secretName: seatrial-tls}
  rules:
    - host: seatrial.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: seatrial, port: {name: http}}
