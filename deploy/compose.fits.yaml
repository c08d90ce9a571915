# Has each scorer of compose.yaml serve the classifiers in SCORER_FITS. See docs/deployment.md.
services:
  scorer-1: &scorer
    environment:
      SCORER_FITS: /fits
      # Like SCORER_MODEL, these must be what the fits were made with.
      SCORER_REVISION: ${SCORER_REVISION:-}
      SCORER_ADAPTER: ${SCORER_ADAPTER:-}
      SCORER_ENCODER: ${SCORER_ENCODER:-}
      SCORER_DTYPE: ${SCORER_DTYPE:-}
    volumes:
      - type: bind
        source: ${SCORER_FITS:?give the full path of the folder of fits}
        target: /fits
        read_only: true
        bind: {create_host_path: false}  # Else a mistyped path would be served as an empty folder.
  scorer-2: *scorer
