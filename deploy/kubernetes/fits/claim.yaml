apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: scorer-fits
  labels: {app.kubernetes.io/name: scorer}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
