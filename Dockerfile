# PyTorch's wheels hold the CUDA runtime, and `docker run --gpus` mounts the host's driver.
# A CUDA base image would only add a second copy of the libraries.
FROM python:3.11-slim-bookworm

# cuda or cpu
ARG DEVICE=cuda

# Triton builds a small C module at run time, with the Python headers of the base image.
# Debian removes old versions from its archive, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN if [ "$DEVICE" = cuda ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi

# The dependencies have a layer of their own, which a change to the source leaves alone.
WORKDIR /src
COPY docs/requirements/ docs/requirements/
RUN pip install --no-cache-dir --no-deps --requirement "docs/requirements/$DEVICE.txt" \
    && pip install --no-cache-dir --no-deps --requirement docs/requirements/common.txt

COPY pyproject.toml README.md ./
COPY chat_templates/ chat_templates/
COPY decoding/ decoding/
COPY server/ server/
RUN pip install --no-cache-dir --no-deps --no-build-isolation . && pip check

# Anyone may write to /cache, so that `docker run --user` works too.
RUN useradd --uid 1000 --create-home tooljig && install -d -m 1777 /cache
USER 1000
WORKDIR /cache
VOLUME /cache

# PyTorch asks for a user name, which a foreign user id lacks. Some clusters mount the driver in /usr/local/nvidia.
ENV USER=tooljig \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1 \
    PORT=8000
EXPOSE 8000

# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

ENTRYPOINT ["sh", "-c", "exec tooljig serve --host 0.0.0.0 --port \"$PORT\" \"$@\"", "tooljig"]
