# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t isn-agent:0.1.0 .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir grpcio numpy protobuf typer && pip install --no-deps /src
CMD ["isn-agent", "serve"]
