# One scorer, with its model and its store on volumes. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: scorer}
    includeSelectors: true
resources: [scorer.yaml]
