# From the top of the checkout:
#   docker build -f deploy/Dockerfile -t crossband .
#   docker build -f deploy/Dockerfile -t crossband:cuda --build-arg TORCH=cu130 .
# The CUDA build of torch brings its own libraries, so both have the same base.
FROM python:3.11-slim-bookworm AS build
ARG TORCH=cpu
ENV PATH=/opt/crossband/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/crossband \
    && pip install --index-url "https://download.pytorch.org/whl/$TORCH" \
        "$(grep '^torch==' constraints.txt)"
COPY . .
RUN pip install --constraint constraints.txt '.[ros]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/crossband /opt/crossband
RUN useradd --uid 10001 --create-home --groups video crossband
USER 10001
ENV PATH=/opt/crossband/bin:$PATH
EXPOSE 5757 9757
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9757/healthz')"]
ENTRYPOINT ["crossband"]
CMD ["run", "/etc/crossband/rig.yaml"]
