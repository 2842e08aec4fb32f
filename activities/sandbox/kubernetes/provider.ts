import { setMaxListeners } from 'node:events';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { digestOf } from '../../../core/digest';
import { InputError, TrialError } from '../../../core/errors';
import type { KubernetesSettings } from '../../../core/pool';
import { untilAborted } from '../../../system/shared-work';
import type { Feature } from '../../task/features';
import { Connections } from '../connections';
import { LABEL } from '../docker/labels';
import { folderOf } from '../folders';
import { named, type Gaps } from '../gaps';
import { Entrypoints } from '../housekeeping/entrypoint';
import type { RunnerSandbox } from '../runner-sandbox';
import {
  BuildError,
  SandboxBrokenError,
  SandboxLostError,
  type Blueprint,
  type SandboxProvider,
  type SandboxRef,
  type SandboxSpec,
} from '../sandbox';
import { startFailure } from '../start-failure';
import { PodBackend } from './backend';
import { dockerImages, withBuildKit, withDocker, type Builder } from './builder';
import { Builds } from './builds';
import { ApiError, Cluster } from './cluster';
import { assertWroteNothing } from './entrypoint';
import { Launcher, rehearse } from './launcher';
import { hostSelector, KEEPER_ARGV, podName } from './manifest';
import { assertCutOff } from './network';
import { Pods, type Followed } from './pods';
import { Records } from './records';
import { assertRights } from './rights';
import { fateOf, surveyOf } from './status';
import { readTemplate, type Template } from './template';

export interface KubernetesOptions {
  hostId: string;
  dataDir: string;
  kubernetes?: KubernetesSettings | undefined;
}

/** Pods for one sandbox, while each is lost before anything was put in it: preempted, or turned away by its node. */
const LAUNCHES = 5;
const OLDEST_MINOR = 30;

interface Live {
  pods: Pods;
  launcher: Launcher;
  records: Records;
  builds: Builds | undefined;
}

function backendOf({ pods, records }: Live, followed: Followed, ref: SandboxRef): PodBackend {
  const survey = surveyOf(followed.pod);
  if (survey) return new PodBackend(pods, followed, survey, () => records.of(ref)?.is_exposed ?? false);
  throw fateOf(followed, false) ?? new SandboxLostError(`pod ${followed.name} has not started`);
}

/** A pod for each sandbox. */
export class KubernetesProvider implements SandboxProvider {
  readonly features: readonly Feature[] = ['own-root', 'gpus'];
  readonly settings: KubernetesSettings;
  private readonly connections = new Connections();
  private readonly entrypoints = new Entrypoints();
  private readonly closing = new AbortController();
  private loaded?: Promise<Cluster>;
  private started?: Promise<Live>;
  private description?: string;
  private read?: Template;

  constructor(private readonly options: KubernetesOptions) {
    this.settings = options.kubernetes ?? {};
    setMaxListeners(0, this.closing.signal);
  }

  cluster(): Promise<Cluster> {
    return (this.loaded ??= Cluster.load(this.settings, this.closing.signal));
  }

  /** The settings, with nothing left to the environment. */
  async settled(): Promise<KubernetesSettings> {
    const { kubeconfig, config, namespace } = await this.cluster();
    return { ...this.settings, kubeconfig, context: config.getCurrentContext(), namespace };
  }

  get builder(): Builder {
    const { buildkit } = this.settings;
    return buildkit === undefined ? withDocker(this.imageLedger) : withBuildKit(buildkit);
  }

  /** A worker asks every few seconds. After the first time, its watch knows. */
  async check(): Promise<string> {
    this.template();
    const cluster = await this.cluster();
    const unreachable = (why: string): InputError =>
      new InputError(
        `Cannot use Kubernetes at ${cluster.server} (${why}). Check KUBECONFIG and its context.`,
      );
    try {
      if (this.description === undefined) {
        const { gitVersion } = await cluster.call(cluster.client.VersionApi, (api) => api.getCode());
        if (Number(/^v?1\.(\d+)/.exec(gitVersion)?.[1]) < OLDEST_MINOR)
          throw unreachable(`it is ${gitVersion}, and closing a command's input needs 1.${OLDEST_MINOR}`);
        await assertRights(cluster, this.settings.registry !== undefined);
        await rehearse(cluster, this.options.hostId, this.template());
        this.description = `Kubernetes ${gitVersion.replace(/^v/, '')} at ${cluster.server}, namespace ${cluster.namespace}`;
      }
    } catch (error) {
      throw error instanceof ApiError ? unreachable(error.message) : error;
    }
    const trouble = (await this.started)?.pods.trouble;
    if (trouble !== undefined) throw unreachable(trouble);
    return this.description;
  }

  gaps({ environment: { image, hasDockerfile, composeFile, gpus, gpuTypes } }: SandboxSpec['task']): Gaps {
    const isBuilt = image === undefined && composeFile === undefined;
    return {
      refused: named({
        'a task with neither environment/Dockerfile nor environment.docker_image': isBuilt && !hasDockerfile,
        'environment/Dockerfile without --image-registry':
          isBuilt && hasDockerfile && this.settings.registry === undefined,
      }),
      ignored: named({
        'environment.gpu_types': gpus && gpuTypes.length > 0,
      }),
    };
  }

  /** Only as far as the registry, since no node has been chosen. */
  async fetchImages({ task: { environment } }: Blueprint, signal: AbortSignal): Promise<void> {
    const { builds } = await untilAborted(this.live(), signal);
    if (environment.image === undefined) await builds?.ensure(environment.dir, signal);
  }

  async create(spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    const live = await untilAborted(this.live(), signal);
    if (live.records.of(spec)) return this.open(spec);
    live.records.begin(spec);
    for (let launches = 1; ; launches++) {
      try {
        return await this.start(live, spec, signal);
      } catch (error) {
        const isWanted = live.records.has(spec) && Date.now() < spec.expiresAt - 5000;
        if (!(error instanceof SandboxLostError) || !isWanted || launches === LAUNCHES) throw error;
        await this.removePod(spec);
      }
    }
  }

  open(ref: SandboxRef): Promise<RunnerSandbox> {
    const name = podName(this.options.hostId, ref);
    return this.connections.open(name, async () => {
      const live = await this.live();
      const followed = await live.pods.find(name);
      if (!followed || followed.uid !== (live.records.of(ref)?.uid ?? followed.uid))
        throw new SandboxLostError(`pod ${name} no longer exists`);
      return backendOf(live, followed, ref);
    });
  }

  async list(trialId?: string): Promise<SandboxRef[]> {
    const { pods, records } = await this.live();
    const watched = pods.all.map(({ pod }) => ({
      trialId: pod.metadata?.annotations?.[LABEL.trial] ?? '',
      role: pod.metadata?.annotations?.[LABEL.role] ?? '',
    }));
    const refs = [...watched, ...records.list()].filter((ref) => ref.trialId === (trialId ?? ref.trialId));
    return [...new Map(refs.map((ref) => [folderOf('', ref), ref])).values()];
  }

  async destroy(ref: SandboxRef): Promise<void> {
    await this.removePod(ref);
    (await this.live()).records.remove(ref);
  }

  storagePath(): Promise<undefined> {
    return Promise.resolve(undefined);
  }

  /** Only the copies that Docker kept of what it built. Nodes and registries have their own rules. */
  async prune(unusedSince: number): Promise<number> {
    return existsSync(this.imageLedger) ? dockerImages(this.imageLedger).prune(unusedSince) : 0;
  }

  close(): void {
    this.connections.closeAll();
    this.closing.abort(new Error('the connection was closed'));
  }

  /** Cleaning up after an earlier worker must not need its file. */
  private template(): Template {
    return (this.read ??= readTemplate(this.settings.template_file));
  }

  private get imageLedger(): string {
    return join(this.options.dataDir, 'images');
  }

  /** The watch starts with the first sandbox that is asked about, so a check leaves nothing running. */
  private live(): Promise<Live> {
    const { hostId } = this.options;
    const { registry } = this.settings;
    return (this.started ??= this.cluster()
      .then(async (cluster) => {
        const pods = await Pods.watch(cluster, hostSelector(hostId));
        const place = digestOf([cluster.config.getCurrentContext(), cluster.namespace]).slice(0, 16);
        const records = new Records(join(this.options.dataDir, 'pods', place));
        const builds =
          registry === undefined ? undefined : new Builds(cluster, hostId, registry, this.builder);
        return {
          pods,
          builds,
          launcher: new Launcher(pods, hostId),
          records,
        };
      })
      .catch((error: unknown) => {
        this.started = undefined;
        throw error;
      }));
  }

  private async start(live: Live, spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    const followed = await this.launch(live, spec, signal);
    const backend = (): Promise<PodBackend> => Promise.resolve(backendOf(live, followed, spec));
    let sandbox: RunnerSandbox | undefined;
    try {
      const opened = (sandbox = await this.connections.open(followed.name, backend));
      const is_exposed = await untilAborted(this.furnish(opened, spec, signal), signal);
      live.records.keep(spec, { uid: followed.uid, is_exposed });
      return opened;
    } catch (error) {
      if (!(error instanceof SandboxBrokenError)) throw error;
      const hint = error.detail.includes('first process')
        ? 'An ENTRYPOINT must stay up, or end with: exec "$@"'
        : 'It needs bash, coreutils and tar';
      const what = `the image ${followed.pod.spec?.containers[0]?.image ?? ''}`;
      const broken = new SandboxBrokenError(`${error.detail}. ${hint}`, false);
      throw startFailure(sandbox ?? { hostTroubles: () => [] }, broken, what);
    }
  }

  private async launch(
    { launcher, builds }: Live,
    spec: SandboxSpec,
    signal: AbortSignal,
  ): Promise<Followed> {
    const { image, dir } = spec.task.environment;
    const plan = { spec, template: this.template(), urgentClass: this.settings.verifier_priority };
    if (image !== undefined) return launcher.launch({ ...plan, image }, signal);
    if (!builds) throw new TrialError('task', 'Building environment/Dockerfile needs --image-registry.');
    for (let isRebuilt = false; ; isRebuilt = true) {
      const built = await builds.ensure(dir, signal);
      try {
        return await launcher.launch({ ...plan, image: built.image }, signal);
      } catch (error) {
        if (!(error instanceof BuildError)) throw error;
        if (isRebuilt || error.kind !== 'task')
          throw new BuildError(
            `The image was pushed, but the nodes cannot have it. ${error.message}`,
            'sandbox',
          );
        await Promise.all([builds.forget(built), this.removePod(spec)]);
      }
    }
  }

  /** Gives whether process 1 is another than the keeper. */
  private async furnish(sandbox: RunnerSandbox, spec: SandboxSpec, signal: AbortSignal): Promise<boolean> {
    // A node has none of the host's folders. They come first, so that they do not count as written.
    for (const { source, target } of spec.mounts ?? []) await sandbox.upload(source, target);
    await sandbox.prepare();
    if (!spec.task.environment.network) await assertCutOff(sandbox, signal);
    const { task } = spec;
    // A healthcheck comes too late for the look at what an ENTRYPOINT wrote.
    const healthcheck = sandbox.admin === undefined ? task.environment.healthcheck : undefined;
    await this.entrypoints.awaitHandover(
      sandbox,
      { ...task, environment: { ...task.environment, healthcheck } },
      KEEPER_ARGV,
      signal,
    );
    if (sandbox.admin !== undefined) await assertWroteNothing(sandbox, signal);
    const first = await sandbox.readFile('/proc/1/cmdline', 1000);
    return !first?.toString().startsWith(KEEPER_ARGV.join('\0'));
  }

  private async removePod(ref: SandboxRef): Promise<void> {
    const name = podName(this.options.hostId, ref);
    this.connections.close(name);
    await (await this.live()).launcher.remove(name);
  }
}
