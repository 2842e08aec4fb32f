# One Linux machine: a gateway, a worker and the embedded Temporal server, with sandboxes in the machine's Docker engine.
#
#   DOCKER_GID=$(stat -c %g /var/run/docker.sock) docker compose -f deploy/compose.yaml up --detach --wait
name: trialflow

x-image: &image
  image: ${TRIALFLOW_IMAGE:-trialflow:docker}

# The engine finds the folders that a sandbox mounts on the machine, so this path must be the same in the container.
x-data: &data
  type: bind
  source: &data-dir ${TRIALFLOW_COMPOSE_DIR:-/var/lib/trialflow}
  target: *data-dir
  bind: { create_host_path: true }

services:
  # Docker makes a missing folder as root.
  prepare:
    <<: *image
    build: { context: .., dockerfile: deploy/Dockerfile, target: docker }
    user: '0'
    entrypoint: [chown, '10001:10001', *data-dir]
    network_mode: none
    volumes: [*data]

  trialflow:
    <<: *image
    pull_policy: never
    depends_on:
      prepare: { condition: service_completed_successfully }
    command:
      - serve
      - --host=${TRIALFLOW_HOST:-127.0.0.1}
      - --port=${TRIALFLOW_PORT:-11000}
      - --max-concurrent=${TRIALFLOW_SLOTS:-8}
      - --tasks-dir=/tasks
      - --start-timeout=60
    environment:
      TRIALFLOW_DATA_DIR: *data-dir
      TRIALFLOW_TOKEN:
    # So that 127.0.0.1 is the machine, for a policy's URL and for the gateway and Temporal's UI.
    network_mode: host
    group_add: ['${DOCKER_GID:?set it to the group of the Docker socket}']
    volumes:
      - *data
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - ${HARBOR_TASKS_DIR:-../examples/tasks}:/tasks:ro
      # Only to see how full its disk is. The container's user cannot read it.
      - { type: bind, source: &engine '${DOCKER_ROOT:-/var/lib/docker}', target: *engine, read_only: true }
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, bash, -c, ': </dev/tcp/${TRIALFLOW_HOST:-127.0.0.1}/${TRIALFLOW_PORT:-11000}']
      interval: 5s
      start_period: 2m
