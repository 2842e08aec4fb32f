# From the root of a checkout:
#
#   docker build -f deploy/Dockerfile -t trialflow .                    for the Helm chart
#   docker build -f deploy/Dockerfile -t trialflow --target docker .    for deploy/compose.yaml

# It needs glibc, Node 20.19 or later, npm and bash. Unless it has tini and CA certificates, it also needs apt.
ARG BASE_IMAGE=node:24-bookworm-slim
# Each of these gives only a program or two.
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.5.0
ARG BUILDKIT_IMAGE=moby/buildkit:v0.32.2
ARG DOCKER_IMAGE=docker:28-cli
ARG TEMPORAL_IMAGE=temporalio/temporal:1.8.3

FROM ${BASE_IMAGE} AS dependencies
ARG NPM_CONFIG_REGISTRY
ENV NPM_CONFIG_AUDIT=false NPM_CONFIG_FUND=false NPM_CONFIG_UPDATE_NOTIFIER=false NPM_CONFIG_IGNORE_SCRIPTS=true
WORKDIR /opt/trialflow
COPY .npmrc package.json package-lock.json ./
RUN npm ci --omit=dev

# Half of it is Temporal's core for other platforms, types and source maps.
FROM dependencies AS trimmed
WORKDIR /opt/trialflow/node_modules
RUN find @temporalio/core-bridge/releases -mindepth 1 -maxdepth 1 ! -name "$(uname -m)-unknown-linux-gnu" -exec rm -r {} + \
    && rm -rf @temporalio/core-bridge/sdk-core @libsql/*-musl \
    && find . -type f \( -name '*.map' -o -name '*.d.ts' \) -delete

FROM dependencies AS build
ARG NPM_CONFIG_REGISTRY
RUN npm install --include=dev --no-save
COPY . .
# The checkout's umask must not keep files from the image's user.
RUN node scripts/build.mjs && mkdir /out && cp -a package.json dist examples /out && chmod -R a+rX /out

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BASE_IMAGE} AS common
RUN if ! command -v tini >/dev/null || [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then \
      apt-get update \
      && apt-get install --yes --no-install-recommends ca-certificates tini \
      && rm -rf /var/lib/apt/lists/*; \
    fi \
    && echo 'trialflow:x:10001:10001::/home/trialflow:/bin/bash' >>/etc/passwd \
    && echo 'trialflow:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 /home/trialflow /var/lib/trialflow \
    && ln -s /opt/trialflow/dist/cli/main.js /usr/local/bin/trialflow
# For the runtimes of "trialflow agents install".
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# A layer of its own, so that a change to the sources moves only a few megabytes.
COPY --from=trimmed /opt/trialflow/node_modules /opt/trialflow/node_modules
ENV TRIALFLOW_DATA_DIR=/var/lib/trialflow HOME=/home/trialflow
WORKDIR /opt/trialflow
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# As process 1, Node would ignore SIGTERM until it has a handler, and would reap no orphan.
ENTRYPOINT ["tini", "--", "trialflow"]
CMD ["--help"]

FROM ${BUILDKIT_IMAGE} AS buildkit

FROM common AS kubernetes
COPY --from=buildkit /usr/bin/buildctl /usr/local/bin/
COPY --from=build /out /opt/trialflow

FROM ${DOCKER_IMAGE} AS docker-cli
FROM ${TEMPORAL_IMAGE} AS temporal

FROM common AS docker
COPY --from=docker-cli /usr/local/bin/docker /usr/local/bin/
COPY --from=docker-cli /usr/local/libexec/docker/cli-plugins /usr/local/libexec/docker/cli-plugins
COPY --from=temporal /usr/local/bin/temporal /usr/local/bin/
COPY --from=build /out /opt/trialflow

# The last stage is the default.
FROM kubernetes
