FROM python:3.11-slim-bookworm

# "cuda" adds flash-linear-attention, and the C compiler that Triton needs for it.
ARG EXTRA=""
RUN if [ -n "$EXTRA" ]; then apt-get update \
        && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; fi \
    && useradd --create-home --uid 10001 scorer \
    && install -d -o scorer -m 700 /data /models

COPY pyproject.toml constraints.txt README.md /src/
COPY rest_bridge /src/rest_bridge
COPY scorer_service /src/scorer_service
RUN pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRA:+[$EXTRA]}"

USER 10001
WORKDIR /home/scorer
# Compiled GPU kernels stay on the volume too, so that only the first start waits for them.
ENV HF_HOME=/models TRITON_CACHE_DIR=/models/triton SCORER_DATA_DIR=/data SCORER_HOST=0.0.0.0
VOLUME ["/models", "/data"]
EXPOSE 8000 50051
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["scorer"]
CMD ["serve"]
