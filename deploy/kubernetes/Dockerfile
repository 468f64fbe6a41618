# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t isn-agent:0.2.0 .
# The full image has the C compiler that the verbs shim and SynCCL's library need.
FROM python:3.12 AS build
RUN --mount=type=bind,target=/src pip wheel --no-deps --wheel-dir /wheels /src/agents

FROM python:3.12-slim
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl && pip check && isn-agent shim
CMD ["isn-agent", "serve"]
