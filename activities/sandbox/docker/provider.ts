import type Docker from 'dockerode';
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit, { type Limit } from 'p-limit';
import { z } from 'zod';
import { sha256 } from '../../../core/digest';
import { InputError, messageOf, TrialError } from '../../../core/errors';
import { inTurn } from '../../../system/shared-work';
import { MAIN_SERVICE } from '../../task/config';
import type { Feature } from '../../task/features';
import type { Task } from '../../task/task';
import { Connections } from '../connections';
import type { Gaps } from '../gaps';
import { Entrypoints } from '../housekeeping/entrypoint';
import type { Backend, RunnerSandbox } from '../runner-sandbox';
import {
  SandboxBrokenError,
  SandboxLostError,
  type Blueprint,
  type SandboxProvider,
  type SandboxRef,
  type SandboxSpec,
} from '../sandbox';
import { namesHostFault, startFailure } from '../start-failure';
import type { GateKit } from './compose/gates';
import { escaped, unescaped } from './compose/model';
import { removeProject, startProject, vettedModel, withImages } from './compose/project';
import { containerBackend, whyEnded } from './container';
import { endpoint } from './endpoint';
import { BUSY, dockerEngine, nullOn, removeContainer, statusOf } from './engine';
import { CAPABILITIES, engineResolvers, gateCommand, gateImage, Gates } from './gate/gate';
import { Images } from './images';
import { keeperCommand, withoutInterpreter } from './keeper';
import { having, LABEL, labelsOf } from './labels';
import { Pulse } from './pulse';
import { Watchdogs } from './watchdogs';

/** Starting a container is mostly CPU work. In turn, a burst's first trials begin at once and its last no later. */
const STARTS_PER_CPU = 2;
/** Against 1,024 for any other container. */
const LEAST_CPU_SHARES = 2;

const infoSchema = z.object({
  ServerVersion: z.string(),
  DockerRootDir: z.string(),
  NCPU: z.number(),
  CPUShares: z.boolean().catch(false),
  Architecture: z.string(),
});

export interface DockerOptions {
  hostId: string;
  /** Where the host notes the images that it built. */
  imageLedger: string;
  /** Where it notes the sandboxes that cannot end themselves. */
  watchedDir: string;
  pidsLimit: number;
  /** For a back end that builds on this one. */
  mounts?: Docker.MountSettings[];
  adapt?: (backend: Backend) => Backend;
}

export class DockerProvider implements SandboxProvider {
  readonly features: readonly Feature[] = [
    'own-root',
    'compose',
    'network-switch',
    'network-allowlist',
    'gpus',
  ];
  private readonly docker = dockerEngine();
  private readonly connections = new Connections();
  private readonly images: Images;
  private readonly watchdogs: Watchdogs;
  private readonly entrypoints = new Entrypoints();
  private readonly pulse: Pulse;
  private starting?: Limit;
  private engineInfo?: z.output<typeof infoSchema>;

  constructor(private readonly options: DockerOptions) {
    this.images = new Images(this.docker, options.imageLedger);
    this.pulse = new Pulse(this.docker, options.hostId);
    this.watchdogs = new Watchdogs(options.watchedDir);
  }

  async check(): Promise<string> {
    const { address } = endpoint();
    try {
      await (this.docker.ping as (options: object) => Promise<unknown>).call(this.docker, {
        abortSignal: AbortSignal.timeout(10_000),
      });
      return `Docker ${(await this.info()).ServerVersion} at ${address}`;
    } catch (error) {
      throw new InputError(
        `Cannot reach Docker at ${address} (${messageOf(error)}). Start Docker or set DOCKER_HOST. ` +
          '--sandbox bubblewrap and apptainer need no Docker, nor does --sandbox local, for tasks that you trust.',
      );
    }
  }

  gaps({ environment }: Task): Gaps {
    const hasImage =
      environment.hasDockerfile || (environment.image ?? environment.composeFile) !== undefined;
    return {
      refused: hasImage ? [] : ['a task with neither environment/Dockerfile nor environment.docker_image'],
      ignored: environment.gpus && environment.gpuTypes.length > 0 ? ['environment.gpu_types'] : [],
    };
  }

  async vet(spec: Blueprint): Promise<void> {
    const { composeFile } = spec.task.environment;
    if (composeFile !== undefined) await vettedModel(composeFile, spec);
  }

  async fetchImages(spec: Blueprint, signal: AbortSignal): Promise<unknown> {
    const { composeFile } = spec.task.environment;
    return composeFile === undefined
      ? this.images.ensure(spec.task, signal)
      : withImages(await vettedModel(composeFile, spec, signal), this.images, signal);
  }

  async lacksImage(task: Task): Promise<boolean> {
    return task.environment.composeFile === undefined && !(await this.images.has(task));
  }

  async canYield({ environment }: Task): Promise<boolean> {
    if (!(await this.info()).CPUShares) return false;
    return (
      environment.composeFile === undefined && !environment.gpus && (await this.storagePath()) !== undefined
    );
  }

  async create(spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    const { composeFile } = spec.task.environment;
    const since = Date.now();
    const what = await (composeFile === undefined
      ? this.createContainer(spec, signal)
      : this.createProject(composeFile, spec, signal));
    signal.throwIfAborted();
    let sandbox: RunnerSandbox | undefined;
    try {
      sandbox = await this.open(spec);
      await sandbox.prepare();
      if (this.watchdogs.has(spec))
        await this.entrypoints.awaitHandover(sandbox, spec.task, keeperCommand(0).slice(0, -1), signal);
      return sandbox;
    } catch (error) {
      if (sandbox && error instanceof SandboxBrokenError) throw startFailure(sandbox, error, what);
      if (sandbox || !(error instanceof SandboxLostError) || !this.watchdogs.has(spec)) throw error;
      // It was gone before it could be opened, and only the engine's events tell why.
      const name = this.nameOf(spec);
      const hasMemoryLimit = !!spec.task.environment.memoryMb;
      const why = await whyEnded(this.docker, { id: name, name, since, hasMemoryLimit, hasEntrypoint: true });
      if (why instanceof SandboxLostError) throw why;
      throw new TrialError(
        'task',
        `The container of ${what} ended as it started: ${why.detail}. An ENTRYPOINT must stay up, or end with: exec "$@"`,
      );
    }
  }

  open(ref: SandboxRef): Promise<RunnerSandbox> {
    const name = this.nameOf(ref);
    return this.connections.open(name, async () =>
      containerBackend(this.docker, name, this.labelsOf(ref), this.watchdogs.dirOf(ref), {
        pulse: this.pulse,
        storage: await this.storagePath(),
      }).then(this.options.adapt),
    );
  }

  async list(trialId?: string): Promise<SandboxRef[]> {
    const filters = having({
      [LABEL.host]: this.options.hostId,
      ...(trialId !== undefined && { [LABEL.trial]: trialId }),
    });
    const containers = await this.docker.listContainers({ all: true, filters });
    const refs = [
      ...containers.map(({ Labels }) => ({
        trialId: Labels[LABEL.trial] ?? '',
        role: Labels[LABEL.role] ?? '',
      })),
      // A project's networks and volumes come before its containers, and go after them.
      ...this.watchdogs.list().filter((ref) => trialId === undefined || ref.trialId === trialId),
    ];
    return [...new Map(refs.map((ref) => [this.nameOf(ref), ref])).values()];
  }

  async destroy(ref: SandboxRef): Promise<void> {
    const name = this.nameOf(ref);
    this.connections.close(name);
    if (!this.watchdogs.has(ref) && (await removeContainer(this.docker, name))) return;
    await removeProject(this.docker, this.watchdogs.dirOf(ref), this.labelsOf(ref));
    this.watchdogs.stop(ref);
  }

  async storagePath(): Promise<string | undefined> {
    const { DockerRootDir } = await this.info();
    return existsSync(DockerRootDir) ? DockerRootDir : undefined;
  }

  prune(unusedSince: number): Promise<number> {
    return this.images.prune(unusedSince);
  }

  close(): void {
    this.connections.closeAll();
  }

  /** Returns what the sandbox was made from, for messages. */
  private async createContainer(spec: SandboxSpec, signal: AbortSignal): Promise<string> {
    const image = await this.images.ensure(spec.task, signal);
    spec.onImage?.();
    const entrypoint = await this.entrypointOf(image);
    const gate = spec.task.environment.hasAllowlist ? await this.gateImage(signal) : undefined;
    if (entrypoint.length > 0 || gate) this.watchdogs.start(spec, this.labelsOf(spec));
    const options = {
      name: this.nameOf(spec),
      ...(await this.containerOptions(spec, image)),
      Entrypoint: entrypoint.length > 0 ? entrypoint : [''],
    };
    const { NCPU } = await this.info();
    this.starting ??= pLimit(STARTS_PER_CPU * NCPU);
    await inTurn(this.starting, signal, async () => {
      if (gate) await this.startGate(spec, gate, signal);
      await this.start(options, signal).catch(refusal(image));
    });
    return `the image ${image}`;
  }

  private async createProject(file: string, spec: SandboxSpec, signal: AbortSignal): Promise<string> {
    const model = await withImages(await vettedModel(file, spec, signal), this.images, signal);
    spec.onImage?.();
    const main = model.services[MAIN_SERVICE];
    if (main?.image !== undefined && !main.command)
      main.entrypoint ??= (await this.entrypointOf(unescaped(main.image))).map(escaped);
    const [mainName, labels] = [this.nameOf(spec), this.labelsOf(spec)];
    const confinement = {
      spec,
      // A trial's id may hold letters that a project's name may not.
      project: `trialflow-${sha256(mainName).slice(0, 20)}`,
      mainName,
      labels,
      pidsLimit: this.options.pidsLimit,
      engineCpus: (await this.info()).NCPU,
      gate: spec.task.environment.hasAllowlist ? await this.gateKit(spec, signal) : undefined,
    };
    signal.throwIfAborted();
    this.watchdogs.start(spec, labels);
    await startProject(this.docker, this.watchdogs.dirOf(spec), model, confinement, signal);
    return `the service "main" of ${file}`;
  }

  private async gateImage(signal: AbortSignal): Promise<string> {
    return gateImage(this.images, `linux/${(await this.info()).Architecture}`, signal);
  }

  private async gateKit(ref: SandboxRef, signal: AbortSignal): Promise<GateKit> {
    const image = await this.gateImage(signal);
    return { image, resolvers: await engineResolvers(this.docker, image, this.labelsOf(ref)) };
  }

  private async startGate(spec: SandboxSpec, image: string, signal: AbortSignal): Promise<void> {
    const options = {
      name: this.gateOf(spec),
      Image: image,
      Cmd: gateCommand(spec.expiresAt),
      StopTimeout: 0,
      Labels: { ...this.labelsOf(spec), [LABEL.gate]: 'true' },
      HostConfig: { AutoRemove: true, CapAdd: CAPABILITIES.gate, LogConfig: { Type: 'none', Config: {} } },
    };
    await this.start(options, signal);
    await new Gates(this.docker, this.labelsOf(spec), 1).set(spec.task.environment.network);
  }

  private async start(
    options: Docker.ContainerCreateOptions & { name: string },
    signal: AbortSignal,
  ): Promise<void> {
    for (let tries = 0; ; tries++) {
      signal.throwIfAborted();
      // Not abortable: the engine would finish it unseen, perhaps after cleanup had looked.
      await this.docker.createContainer(options).catch(nullOn(409));
      signal.throwIfAborted();
      try {
        await this.docker.getContainer(options.name).start().catch(nullOn(304));
        return;
      } catch (error) {
        // Another create has reserved the name and not finished yet.
        if (statusOf(error) !== 404 || tries === BUSY.tries) throw error;
        await sleep(BUSY.delayMs);
      }
    }
  }

  private async entrypointOf(image: string): Promise<string[]> {
    const { Config } = await this.docker.getImage(encodeURI(image)).inspect();
    return withoutInterpreter([Config.Entrypoint ?? []].flat());
  }

  private async info(): Promise<z.output<typeof infoSchema>> {
    return (this.engineInfo ??= infoSchema.parse(await this.docker.info()));
  }

  private nameOf({ trialId, role }: SandboxRef): string {
    return `trialflow-${this.options.hostId}-${trialId}-${role}`;
  }

  private gateOf(ref: SandboxRef): string {
    return `gate-${this.nameOf(ref)}`;
  }

  private labelsOf(ref: SandboxRef): Record<string, string> {
    return labelsOf(this.options.hostId, ref);
  }

  private async containerOptions(spec: SandboxSpec, image: string): Promise<Docker.ContainerCreateOptions> {
    const { cpus, memoryMb, gpus, network, switchesNetwork, hasAllowlist, workdir } = spec.task.environment;
    const memory = (memoryMb ?? 0) * 1024 * 1024;
    return {
      Image: image,
      Cmd: keeperCommand(spec.expiresAt),
      // Podman sends SIGTERM even before a forced removal, and the keeper ignores that.
      StopTimeout: 0,
      Env: Object.entries(spec.env).map(([name, value]) => `${name}=${value}`),
      ...(workdir !== undefined && { WorkingDir: workdir }),
      Labels: {
        ...this.labelsOf(spec),
        ...(hasAllowlist ? { [LABEL.gates]: '1' } : switchesNetwork && { [LABEL.egress]: 'bridge' }),
        [LABEL.expires]: new Date(spec.expiresAt).toISOString(),
      },
      HostConfig: {
        AutoRemove: true,
        Mounts: [
          ...(this.options.mounts ?? []),
          ...(spec.mounts ?? []).map(({ source, target }) => ({
            Type: 'bind' as const,
            Source: source,
            Target: target,
            ReadOnly: true,
          })),
        ],
        PidsLimit: this.options.pidsLimit,
        // The engine refuses a limit above the CPUs that it has.
        NanoCpus: Math.round(1e9 * Math.min(cpus ?? 0, (await this.info()).NCPU)),
        ...(spec.yields && { CpuShares: LEAST_CPU_SHARES }),
        Memory: memory,
        MemorySwap: memory,
        LogConfig: { Type: 'none', Config: {} },
        ...(gpus ? { DeviceRequests: [{ Driver: 'nvidia', Count: gpus, Capabilities: [['gpu']] }] } : {}),
        ...(!network && { NetworkMode: 'none' }),
        ...(hasAllowlist && { NetworkMode: `container:${this.gateOf(spec)}`, CapDrop: CAPABILITIES.dropped }),
      },
    };
  }
}

/** The engine answers 400 to what the task asked for, such as an image without bash. */
function refusal(image: string): (error: unknown) => never {
  return (error) => {
    if (/could not select device driver|nvidia-container-cli|GPU vendor/.test(messageOf(error)))
      throw new TrialError(
        'task',
        `This host's Docker cannot give environment.gpus: ${messageOf(error).trim()}. It needs as many GPUs, and the NVIDIA Container Toolkit.`,
      );
    if (statusOf(error) !== 400 || namesHostFault(messageOf(error))) throw error;
    throw new TrialError(
      'task',
      `Docker cannot start ${image}, which needs bash and coreutils: ${messageOf(error).trim()}`,
    );
  };
}
