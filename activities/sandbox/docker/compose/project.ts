/** A sandbox that is a Compose project. Compose makes it; the engine's labels are what it is found and removed by. */
import type Docker from 'dockerode';
import { relative, resolve } from 'node:path';
import { InputError, TrialError } from '../../../../core/errors';
import { withLock } from '../../../../system/lock';
import type { Blueprint } from '../../sandbox';
import { namesHostFault } from '../../start-failure';
import { nullOn, removeContainer } from '../engine';
import { startGates } from '../gate/gate';
import type { Images } from '../images';
import { having, LABEL } from '../labels';
import { ComposeError, composeUp, endEarlierCommands } from './cli';
import { confine, egressOf, type Confinement } from './confine';
import { assertAllowed, demandsOf, readsOf } from './consent';
import { readModel, unescaped, type Model } from './model';
import { SERVICE_LABEL } from './sidecars';

const BUILD_KEYS = [
  'context',
  'dockerfile',
  'args',
  'target',
  'tags',
  'labels',
  'cache_from',
  'no_cache',
  'pull',
];
/** What Compose says when it is the task's services that do not come up. Anything else is worth a retry. */
const TASK_FAULT =
  /unhealthy|exited \(|didn't complete successfully|OCI runtime|could not select device driver|invalid/i;

/** The task's model, if it asks for nothing that is refused. It starts nothing. */
export async function vettedModel(
  file: string,
  { task, env, consent }: Blueprint,
  signal?: AbortSignal,
): Promise<Model> {
  const { compose: allowed = [], variables = {} } = consent ?? {};
  assertAllowed(file, readsOf(file, task.dir), allowed);
  const model = await readModel(file, task.environment, { ...variables, ...env }, signal);
  assertAllowed(file, demandsOf(model, task.dir), allowed);
  for (const [name, { build = {} }] of Object.entries(model.services)) {
    const key = Object.keys(build).find((each) => !BUILD_KEYS.includes(each));
    if (key)
      throw new InputError(
        `${file}: trialflow does not support services.${name}.build.${key}. Remove it, or name a built image.`,
      );
  }
  const unknown = [...task.artifacts, ...task.verifier.collect].find(
    ({ service }) => !(service in model.services),
  );
  if (unknown && task.environment !== task.verifier.environment)
    throw new InputError(`task.toml names the service "${unknown.service}", which ${file} does not have.`);
  return model;
}

/** Builds go through the host's own cache, so that a thousand trials build once and unused images are pruned. */
export async function withImages(model: Model, images: Images, signal: AbortSignal): Promise<Model> {
  const services = Object.values(model.services);
  const built = new Map<string | undefined, string>();
  for (const service of services) {
    if (!service.build) continue;
    const { context, dockerfile, args, target } = service.build;
    const dir = unescaped(context);
    const buildargs = Object.entries(args).flatMap(([name, value]) =>
      value === null ? [] : [[name, unescaped(value)] as const],
    );
    const image = await images.built(
      {
        dir,
        dockerfile: relative(dir, resolve(dir, unescaped(dockerfile))),
        buildargs: Object.fromEntries(buildargs),
        target,
        platform: service.platform,
      },
      signal,
    );
    built.set(service.image, image);
    service.image = image;
  }
  for (const service of services) {
    // A service may name the image that another one builds.
    if (!service.build)
      service.image =
        built.get(service.image) ?? (await images.pulled(service.image ?? '', signal, service.platform));
    Object.assign(service, { build: undefined, pull_policy: 'never' });
  }
  return model;
}

async function lastWords(docker: Docker, labels: Record<string, string>): Promise<string> {
  const containers = await docker.listContainers({ all: true, filters: having(labels) });
  const culprit = containers.find(({ Status }) => /unhealthy|Exited \([1-9]/.test(Status));
  if (!culprit) return '';
  const logs = await docker.getContainer(culprit.Id).logs({ stdout: true, stderr: true, tail: 10 });
  // Each line comes in a frame with a header of 8 bytes.
  const printed = Buffer.from(logs)
    .toString('latin1')
    .replace(/\p{Cc}\0{3}[^]{4}/gu, '')
    .trim();
  return ` The service "${culprit.Labels[SERVICE_LABEL] ?? ''}" printed: ${Buffer.from(printed, 'latin1').toString().slice(-600) || 'nothing'}`;
}

/** Adopts what an earlier attempt made. `dir` is the project's folder on the host. */
export async function startProject(
  docker: Docker,
  dir: string,
  model: Model,
  confinement: Confinement,
  signal: AbortSignal,
): Promise<void> {
  const { spec, project, labels, gate } = confinement;
  const confined = confine(model, confinement);
  const start = async (): Promise<void> => {
    if (spec.task.environment.switchesNetwork || gate)
      await docker
        .createNetwork({ Name: egressOf(project), CheckDuplicate: true, Labels: labels })
        .catch(nullOn(409));
    await composeUp(dir, confined, signal, async () => {
      if (gate) await startGates(docker, labels, spec.task.environment.network);
    });
  };
  try {
    await withLock(resolve(dir, 'up'), start, signal);
  } catch (error) {
    if (!(error instanceof ComposeError)) throw error;
    if (/address pool/.test(error.message))
      throw new Error(
        'Docker has no subnet left for another Compose network. Give it more default-address-pools, or lower --max-concurrent.',
        { cause: error },
      );
    if (!TASK_FAULT.test(error.message) || namesHostFault(error.message)) throw error;
    throw new TrialError(
      'task',
      `The services of ${spec.task.environment.composeFile ?? ''} did not come up: ${error.message}.${await lastWords(docker, labels)}`,
    );
  }
}

/** Removes every container, network and volume that has `labels`. */
export async function removeProject(
  docker: Docker,
  dir: string,
  labels: Record<string, string>,
): Promise<void> {
  await endEarlierCommands(dir);
  const filters = having(labels);
  const containers = await docker.listContainers({ all: true, filters });
  // Podman removes no container whose network another still uses.
  for (const isGate of [false, true])
    await Promise.all(
      containers
        .filter(({ Labels }) => LABEL.gate in Labels === isGate)
        .map(({ Id }) => removeContainer(docker, Id)),
    );
  for (const { Id } of await docker.listNetworks({ filters }))
    await docker.getNetwork(Id).remove().catch(nullOn(404));
  for (const name of await volumeNames(docker, filters))
    await docker.getVolume(name).remove().catch(nullOn(404));
}

async function volumeNames(docker: Docker, filters: { label: string[] }): Promise<string[]> {
  // Some engines answer null rather than an empty list.
  const volumes = (await docker.listVolumes({ filters })).Volumes as Docker.VolumeInspectInfo[] | null;
  return (volumes ?? []).map(({ Name }) => Name);
}
