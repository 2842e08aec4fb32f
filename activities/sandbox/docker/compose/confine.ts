/** Turns a task's Compose model into one trial's project: labelled, limited, and sharing no name or port with another. */
import { InputError } from '../../../../core/errors';
import { MAIN_SERVICE } from '../../../task/config';
import type { SandboxSpec } from '../../sandbox';
import { keeperCommand } from '../keeper';
import { LABEL } from '../labels';
import { logFolderOf } from './consent';
import { defeatsGate, putBehindGates, type GateKit } from './gates';
import { escaped, type Model, type Service } from './model';

const EGRESS = 'trialflow-egress';
/** Without an address on the bridge, the host's own ports are out of reach too. */
const SEALED = { internal: true, driver_opts: { 'com.docker.network.bridge.inhibit_ipv4': 'true' } };

export interface Confinement {
  spec: SandboxSpec;
  project: string;
  mainName: string;
  labels: Record<string, string>;
  pidsLimit: number;
  engineCpus: number;
  /** Set if the task has an allowlist. */
  gate: GateKit | undefined;
}

export const egressOf = (project: string): string => `${project}-egress`;

const mapValues = <A, B>(
  table: Record<string, A>,
  change: (value: A, name: string) => B,
): Record<string, B> =>
  Object.fromEntries(Object.entries(table).map(([name, value]) => [name, change(value, name)]));

/** Mounts of Harbor's log folders become volumes, where a sidecar wants one. The agent has the folders in any case. */
function shareLogs(model: Model): void {
  const { [MAIN_SERVICE]: main, ...sidecars } = model.services;
  if (main) main.volumes = main.volumes.filter(({ source }) => logFolderOf(source) === undefined);
  for (const service of Object.values(sidecars)) {
    service.volumes = service.volumes.map((mount) => {
      const folder = logFolderOf(mount.source);
      if (folder === undefined) return mount;
      const source = `trialflow-logs-${folder}`;
      if (!(source in model.volumes))
        main?.volumes.push({ type: 'volume', source, target: `/logs/${folder}` });
      model.volumes[source] = {};
      return { type: 'volume', source, target: mount.target, read_only: mount.read_only };
    });
  }
}

/** Services still reach each other. One more network is the way out, for the phases that have one. */
function seal(model: Model, { spec, project, gate }: Confinement): void {
  const { network, switchesNetwork, composeFile = '' } = spec.task.environment;
  const refuse = (where: string): never => {
    throw new InputError(
      `${composeFile}: ${where} would get round "${gate ? 'allowlist' : 'no-network'}". Remove one of them.`,
    );
  };
  const gated: string[] = [];
  for (const [name, service] of Object.entries(model.services)) {
    if (!/^(none|service:.*|)$/.test(service.network_mode ?? '')) refuse(`services.${name}.network_mode`);
    const hasWayOut = Object.keys(service.networks ?? {}).some((joined) => !model.networks[joined]?.internal);
    const key = gate && (hasWayOut || service.network_mode?.startsWith('service:')) && defeatsGate(service);
    if (key) refuse(`services.${name}.${key}`);
    if (!hasWayOut || !(switchesNetwork || gate)) continue;
    if (gate) gated.push(name);
    else service.labels[LABEL.egress] = egressOf(project);
    if (network || gate) service.networks = { ...service.networks, [EGRESS]: null };
  }
  model.networks = mapValues(model.networks, (each, name) =>
    each.external || (each.driver ?? 'bridge') !== 'bridge'
      ? refuse(`networks.${name}`)
      : { ...each, ...SEALED },
  );
  if (network || gate) model.networks[EGRESS] = { name: egressOf(project), external: true };
  if (!gate) return;
  putBehindGates(model.services, gated, gate, spec.expiresAt);
  const main = model.services[MAIN_SERVICE];
  if (main) main.labels[LABEL.gates] = String(gated.length);
}

function confineService(service: Service, { labels, pidsLimit, engineCpus }: Confinement): Service {
  const { container_name, deploy, restart = 'no' } = service;
  const { limits, ...resources } = deploy?.resources ?? {};
  return {
    ...service,
    // The name still resolves, inside the project.
    container_name: undefined,
    networks:
      service.networks &&
      mapValues(service.networks, (joined) => ({
        ...joined,
        aliases: [...(joined?.aliases ?? []), container_name ?? []].flat(),
      })),
    ports: undefined,
    profiles: undefined,
    labels: { ...service.labels, ...labels },
    // Compose would fill an empty one from its own environment.
    environment: Object.fromEntries(
      Object.entries(service.environment).filter(([, value]) => value !== null),
    ),
    // "always" would bring it back with the engine, long after its trial.
    restart: ['always', 'unless-stopped'].includes(restart) ? 'on-failure' : restart,
    // As for a plain container, so that Podman does not wait before it removes one.
    stop_grace_period: '0s',
    logging: { driver: 'json-file', options: { 'max-size': '1m' } },
    deploy: deploy && { ...deploy, resources },
    pids_limit: pidsLimit,
    cpus: Math.min(Number(service.cpus ?? limits?.cpus ?? 0), engineCpus) || undefined,
    mem_limit: service.mem_limit ?? limits?.memory,
  };
}

/** As in Harbor, the file's command and limits win over task.toml's, and task.toml's variables over the file's. */
function asAgents(main: Service, { spec, mainName, engineCpus }: Confinement): Service {
  const { cpus = 0, memoryMb, gpus, workdir } = spec.task.environment;
  const memory = main.mem_limit ?? (memoryMb ? `${Math.floor(memoryMb)}m` : undefined);
  const resources = main.deploy?.resources;
  const devices = [{ driver: 'nvidia', count: gpus, capabilities: ['gpu'] }];
  return {
    ...main,
    container_name: mainName,
    command: main.command ?? keeperCommand(spec.expiresAt).map(escaped),
    environment: { ...main.environment, ...mapValues(spec.env, escaped) },
    working_dir: workdir === undefined ? main.working_dir : escaped(workdir),
    volumes: [
      ...main.volumes,
      ...(spec.mounts ?? []).map(({ source, target }) => ({
        type: 'bind',
        source: escaped(source),
        target,
        read_only: true,
      })),
    ],
    restart: 'no',
    cpus: main.cpus ?? (Math.min(cpus, engineCpus) || undefined),
    mem_limit: memory,
    memswap_limit: main.memswap_limit ?? memory,
    ...(gpus && !main.gpus && !resources?.reservations?.devices
      ? { deploy: { ...main.deploy, resources: { reservations: { ...resources?.reservations, devices } } } }
      : {}),
  };
}

export function confine(given: Model, confinement: Confinement): object {
  const { spec, project, labels } = confinement;
  const model = structuredClone(given);
  // Ours say which networks a container may join.
  for (const service of Object.values(model.services))
    service.labels = Object.fromEntries(
      Object.entries(service.labels).filter(([name]) => !name.startsWith('trialflow.')),
    );
  shareLogs(model);
  if (spec.task.environment.network !== true || spec.task.environment.switchesNetwork)
    seal(model, confinement);
  const count = Object.values(model.services).reduce(
    (sum, { scale, deploy }) => sum + (scale ?? deploy?.replicas ?? 1),
    0,
  );
  const own = (entry: Record<string, unknown>): object =>
    entry.external ? entry : { ...entry, name: undefined, labels };
  return {
    ...model,
    name: project,
    networks: mapValues(model.networks, own),
    volumes: mapValues(model.volumes, own),
    services: mapValues(model.services, (service, name) => {
      const confined = confineService(service, confinement);
      if (name !== MAIN_SERVICE) return confined;
      return {
        ...asAgents(confined, confinement),
        labels: { ...confined.labels, [LABEL.containers]: String(count) },
      };
    }),
  };
}
