# Three targets: control (the operator and the router), server-cpu and server-cuda. `make images` builds them all.

# Debian with the Python of .python-version. server-cuda also needs Python's headers, which this one has.
ARG BASE_IMAGE=docker.io/library/python:3.14-slim-trixie

# pyproject.toml's dependencies, split by image. They get layers of their own, which stay cached when the code changes.
FROM ${BASE_IMAGE} AS requirements
WORKDIR /build
COPY pyproject.toml ./
RUN python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['optional-dependencies']['nixl'], sep='\n', file=open('nixl.txt', 'w')); \
print(*project['dependencies'], sep='\n')" >all.txt \
 && grep -E '^(aiohttp|kopf|kubernetes|msgspec|prometheus-client|pydantic|uvloop)\b' all.txt >control.txt \
 && grep -vE '^(kopf|kubernetes)\b' all.txt >server.txt

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/pagetide/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/pagetide/venv \
 && useradd --uid 65532 --user-group --home-dir /cache pagetide \
 && install -d -o pagetide -g pagetide /cache
COPY constraints.txt /opt/pagetide/
ENTRYPOINT ["pagetide"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS control-build
COPY --from=requirements /build/control.txt /opt/pagetide/
# Bytecode for the whole Kubernetes client, little of which is ever imported, would double this layer.
RUN cd /opt/pagetide && pip install --no-compile --constraint constraints.txt --requirement control.txt
COPY --from=wheel /wheel /opt/pagetide/wheel
# Importing compiles just what is used, which a pod with a read-only root would do again at every start.
RUN pip install --no-deps /opt/pagetide/wheel/*.whl \
 && python -c "import uvloop, pagetide_operator.controllers.handlers; from pagetide.router import command, discovery, server" \
 && pip uninstall --yes pip

# Copied, because pip would stay in the layers of `base`.
FROM ${BASE_IMAGE} AS control
ENV PATH=/opt/pagetide/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 65532 --user-group pagetide
COPY --from=control-build /opt/pagetide/venv /opt/pagetide/venv
ENTRYPOINT ["pagetide"]
USER 65532:65532

# A server writes only to /cache and /tmp, so its root can be read-only.
FROM base AS server
ENV HF_HOME=/cache/huggingface PAGETIDE_KERNEL_CACHE=/cache/kernels TRITON_CACHE_DIR=/cache/triton
COPY --from=requirements /build/server.txt /opt/pagetide/
EXPOSE 8000

FROM server AS server-cpu
# The default index has only CUDA builds of torch, which are gigabytes larger. Empty: use pip's own settings.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN cd /opt/pagetide \
 && pip install --constraint constraints.txt --no-deps ${TORCH_INDEX_URL:+--index-url $TORCH_INDEX_URL} torch \
 && pip install --constraint constraints.txt --requirement server.txt
COPY --from=requirements /build/nixl.txt /opt/pagetide/
# nixl depends on one build per CUDA version, and either runs on a CPU.
RUN cd /opt/pagetide && pip install --constraint constraints.txt --no-deps --requirement nixl.txt nixl-cu13
COPY --from=wheel /wheel /opt/pagetide/wheel
RUN pip install --no-deps /opt/pagetide/wheel/*.whl \
 && PAGETIDE_KERNEL_CACHE=/opt/pagetide/kernels python -m pagetide_kernels.cpu \
 && chmod -R a+rX /opt/pagetide/kernels
ENV PAGETIDE_PREBUILT_KERNELS=/opt/pagetide/kernels
USER 65532:65532

# torch's wheels bring the CUDA libraries and Triton, and the container runtime brings the driver.
FROM server AS server-cuda
# Triton compiles a C launcher for its kernels at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN cd /opt/pagetide && pip install --constraint constraints.txt --requirement server.txt
COPY --from=requirements /build/nixl.txt /opt/pagetide/
RUN cd /opt/pagetide && pip install --constraint constraints.txt --requirement nixl.txt
COPY --from=wheel /wheel /opt/pagetide/wheel
RUN pip install --no-deps /opt/pagetide/wheel/*.whl
# GKE mounts the driver at this path, and the image must add it to the library path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
# Fails without a CUDA torch, its own Triton, a compiler, Python's headers or a writable cache.
RUN python -m pagetide_kernels.triton
