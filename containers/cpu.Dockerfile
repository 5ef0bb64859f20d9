# Untested: no container engine has built this file.
# From the root of a clone: docker build -f containers/cpu.Dockerfile -t llamaloom .
FROM python:3.12 AS build
COPY . /source
RUN LLAMALOOM_CPU_VARIANTS=all pip wheel /source --wheel-dir /wheels

FROM python:3.12-slim
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-index --find-links /wheels llamaloom \
    && install --directory --owner nobody /cache
USER nobody
ENV LLAMA_ARG_HOST=0.0.0.0 LLAMALOOM_CACHE=/cache HF_HOME=/cache/huggingface
EXPOSE 8080
ENTRYPOINT ["llamaloom"]
CMD ["--help"]
