# Targets: gpu (the default), cpu, train, species and loadtest. docs/guide/deployment.md says how to build and run them.
ARG BASE=python:3.14-slim-trixie
ARG SPECIES_BASE=gpu

FROM $BASE AS base
# rasterio's wheel links to the system's libexpat.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libexpat1 tini \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
# The root file system is read-only at run time, so bytecode is compiled now.
ENV UV_CONSTRAINT=/src/constraints.txt UV_BUILD_CONSTRAINT=/src/constraints.txt UV_PYTHON=/opt/crowncount/bin/python \
    UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_SYSTEM_CERTS=1 PATH=/opt/tools/bin:$PATH
WORKDIR /src
COPY constraints.txt ./
RUN python3 -m venv /opt/tools && pip install --no-cache-dir --constraint constraints.txt uv \
    && python3 -m venv --without-pip /opt/crowncount

# pycuda has no wheels. It needs only CUDA's headers, and the name of the driver library that the host will supply.
FROM build AS pycuda
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN uv pip install --target /cuda nvidia-cuda-runtime nvidia-cuda-profiler-api \
    && gcc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o /usr/local/lib/libcuda.so \
    && printf '%s\n' 'CUDA_ROOT = "/cuda/nvidia/cu13"' 'CUDA_ENABLE_CURAND = False' 'CXXFLAGS = ["-g0"]' \
        'LDFLAGS = ["-Wl,--no-as-needed", "-lcuda"]' >/etc/aksetup-defaults.py \
    && PIP_CONSTRAINT=constraints.txt pip wheel --no-cache-dir --no-deps --wheel-dir /wheels pycuda

FROM build AS cpu-libraries
COPY pyproject.toml ./
RUN uv pip install --requirements pyproject.toml

FROM cpu-libraries AS loadtest-libraries
RUN uv pip install --requirements pyproject.toml --extra loadtest

FROM cpu-libraries AS gpu-libraries
COPY --from=pycuda /wheels /wheels
RUN uv pip install --requirements pyproject.toml --extra gpu /wheels/*.whl

FROM gpu-libraries AS train-libraries
RUN uv pip install --requirements pyproject.toml --extra train

# The code is a separate layer, so that a new release reuses the layer of libraries.
FROM build AS code
COPY . .
RUN uv pip install --no-deps . && rm /opt/crowncount/.lock

FROM base AS runtime
# sqlite3 is for backups.
RUN apt-get update && apt-get install --yes --no-install-recommends sqlite3 && rm -rf /var/lib/apt/lists/* \
    && python3 -m pip uninstall --yes --root-user-action ignore pip \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp crowncount \
    && install --directory --owner 10001 --group 10001 /data
ENV PATH=/opt/crowncount/bin:$PATH HOME=/tmp CROWNCOUNT_DATA_DIR=/data CROWNCOUNT_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
EXPOSE 8000
# tini reaps the children of a process that was killed.
ENTRYPOINT ["tini", "--", "crowncount"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=cpu-libraries /opt/crowncount /opt/crowncount
COPY --from=code /opt/crowncount /opt/crowncount
ENV CROWNCOUNT_DEVICE=cpu

FROM runtime AS loadtest
COPY --from=loadtest-libraries /opt/crowncount /opt/crowncount
COPY --from=code /opt/crowncount /opt/crowncount
COPY loadtest /opt/scenarios/loadtest
ENV PYTHONPATH=/opt/scenarios
ENTRYPOINT ["tini", "--", "python", "-m", "loadtest.run"]
CMD ["--help"]

# GKE mounts the driver at /usr/local/nvidia, and does not add it to the library path.
FROM runtime AS nvidia-runtime
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

FROM nvidia-runtime AS train
COPY --from=train-libraries /opt/crowncount /opt/crowncount
COPY --from=code /opt/crowncount /opt/crowncount

FROM nvidia-runtime AS gpu
COPY --from=gpu-libraries /opt/crowncount /opt/crowncount
COPY --from=code /opt/crowncount /opt/crowncount
# A container without a GPU fails at startup instead of falling back to the CPU.
ENV CROWNCOUNT_DEVICE=gpu

# Another target, with the weights that naming species would otherwise download on first use.
FROM $SPECIES_BASE AS species
USER 0:0
RUN python -c "import pathlib; from crowncount.engines.backbone.weights import download_weights; \
download_weights(pathlib.Path('/opt/backbone'))"
USER 10001:10001
ENV CROWNCOUNT_BACKBONE_FILE=/opt/backbone/model.safetensors

# The last stage is the default target.
FROM gpu
