# Adds a volume of fits to the base or to the gpu overlay. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: scorer}
      spec:
        template:
          spec:
            containers:
              - name: scorer
                env: [{name: SCORER_FITS, value: /fits}]
                volumeMounts: [{name: fits, mountPath: /fits}]
            volumes: [{name: fits, persistentVolumeClaim: {claimName: scorer-fits}}]
