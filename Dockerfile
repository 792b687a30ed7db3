# The image of the head and of the workers. Its torch is the CUDA build, which also runs without a GPU.
FROM python:3.11-slim-bookworm

# Triton compiles a small C module when it first meets a GPU. KubeRay's own probes may call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 seatrial

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[images,mlflow,postgres,s3]'

USER 1000
WORKDIR /home/seatrial
ENV HOME=/home/seatrial RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
# Without this file, Ray asks the cloud metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
CMD ["seatrial", "--help"]
