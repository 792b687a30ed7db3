# Runs, logs and downloaded bases. Every node mounts it, so the storage class must allow that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: seatrial
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
