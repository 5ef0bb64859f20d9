# Untested: no container engine has built this file.
# From the root of a clone: docker build -f containers/cuda.Dockerfile -t llamaloom:cuda .
# CUDA comes as NVIDIA's wheels, and the driver from the host, with `docker run --gpus all`.
FROM python:3.12-bookworm AS build
ARG ARCHITECTURES=75,80,86,89,90,120
ENV LLAMALOOM_CPU_VARIANTS=all LLAMALOOM_CUDA_TOOLKIT=wheels
ENV LLAMALOOM_CUDA_ARCHITECTURES=$ARCHITECTURES
COPY . /source
RUN pip wheel "/source[cuda]" --wheel-dir /wheels

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-index --find-links /wheels "llamaloom[cuda]" \
    && install --directory --owner nobody /cache
USER nobody
ENV LLAMA_ARG_HOST=0.0.0.0 LLAMALOOM_CACHE=/cache HF_HOME=/cache/huggingface
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080
ENTRYPOINT ["llamaloom"]
CMD ["--help"]
