apiVersion: apps/v1
kind: Deployment
metadata: {name: scorer}
spec:
  replicas: 1
  strategy: {type: Recreate}  # The volumes attach to one node at a time.
  template:
    spec:
      terminationGracePeriodSeconds: 150  # Longer than a request's deadline.
      # Else a Service named scorer would set SCORER_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: scorer
          image: scorer-service
          envFrom:  # SCORER_API_KEY, and any other setting or HF_TOKEN.
            - secretRef: {name: scorer}
          env:
            - name: OMP_NUM_THREADS  # torch would count the node's cores.
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          # The first start downloads the model.
          startupProbe: {grpc: {port: 50051}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 6}
          resources:
            requests: {cpu: "4", memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: scorer-models}}
        - {name: data, persistentVolumeClaim: {claimName: scorer-data}}
---
apiVersion: v1
kind: Service
metadata: {name: scorer}
spec:
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: scorer-models}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 30Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: scorer-data}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
