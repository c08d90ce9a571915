# The base with one NVIDIA GPU. Build the image with --build-arg EXTRA=cuda.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: scorer-service, newTag: cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: scorer}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: scorer
                env: [{name: SCORER_DEVICE, value: cuda}]
                resources:
                  limits: {nvidia.com/gpu: 1}
