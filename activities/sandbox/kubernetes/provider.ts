import { setMaxListeners } from 'node:events';
import { existsSync, mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { InputError, TrialError } from '../../../core/errors';
import { readJson, readText, writeOnce } from '../../../system/files';
import { untilAborted } from '../../../system/shared-work';
import type { Feature } from '../../task/features';
import { Connections } from '../connections';
import { isRoot } from '../container';
import { LABEL } from '../docker/labels';
import { folderOf, listFolders } from '../folders';
import { named, type Gaps } from '../gaps';
import { Entrypoints } from '../housekeeping/entrypoint';
import { parseDockerfile } from '../rootfs/dockerfile';
import type { RunnerSandbox } from '../runner-sandbox';
import {
  BuildError,
  SandboxBrokenError,
  SandboxLostError,
  type SandboxProvider,
  type SandboxRef,
  type SandboxSpec,
} from '../sandbox';
import { startFailure } from '../start-failure';
import { PodBackend } from './backend';
import { dockerImages, withBuildKit, withDocker, type Builder } from './builder';
import { Builds } from './builds';
import { ApiError, Cluster } from './cluster';
import { Launcher } from './launcher';
import { hostSelector, KEEPER_ARGV, podName } from './manifest';
import { assertCutOff } from './network';
import { Pods, type Followed } from './pods';
import { assertRights } from './rights';
import { fateOf, surveyOf } from './status';
import { readTemplate, type Template } from './template';

export interface KubernetesSettings {
  namespace?: string | undefined;
  /** Where built images go. */
  registry?: string | undefined;
  templateFile?: string | undefined;
  urgentClass?: string | undefined;
  buildkit?: string | undefined;
}

export interface KubernetesOptions {
  hostId: string;
  dataDir: string;
  kubernetes?: KubernetesSettings | undefined;
}

/** Pods for one sandbox, while each is lost before anything was put in it: preempted, or turned away by its node. */
const LAUNCHES = 5;

/** Written once the sandbox has been handed out. `is_exposed` is found before the policy can change the answer. */
const recordSchema = z.object({ version: z.literal(1), uid: z.string(), is_exposed: z.boolean() });

function startsAsUser(dockerfile: string): boolean {
  const last = (wanted: string): string | undefined =>
    parseDockerfile(dockerfile).findLast(({ name }) => name === wanted)?.text;
  return last('ENTRYPOINT') !== undefined && !isRoot(last('USER') ?? '');
}

interface Live {
  pods: Pods;
  launcher: Launcher;
  builds: Builds | undefined;
}

/** A pod for each sandbox. Each also has a folder on the host, made before the pod and removed after it, so listing asks nobody. */
export class KubernetesProvider implements SandboxProvider {
  readonly features: readonly Feature[] = ['own-root', 'gpus'];
  readonly settings: KubernetesSettings;
  private readonly template: Template;
  private readonly root: string;
  private readonly connections = new Connections();
  private readonly entrypoints = new Entrypoints();
  private readonly closing = new AbortController();
  private loaded?: Promise<Cluster>;
  private started?: Promise<Live>;
  private description?: string;

  constructor(private readonly options: KubernetesOptions) {
    this.settings = options.kubernetes ?? {};
    this.template = readTemplate(this.settings.templateFile);
    this.root = join(options.dataDir, 'pods');
    setMaxListeners(0, this.closing.signal);
  }

  cluster(): Promise<Cluster> {
    return (this.loaded ??= Cluster.load(this.settings.namespace, this.closing.signal));
  }

  get builder(): Builder {
    const { buildkit } = this.settings;
    return buildkit === undefined ? withDocker(this.imageLedger) : withBuildKit(buildkit);
  }

  /** A worker asks every few seconds. After the first time, its watch knows. */
  async check(): Promise<string> {
    const cluster = await this.cluster();
    const unreachable = (why: string): InputError =>
      new InputError(
        `Cannot use Kubernetes at ${cluster.server} (${why}). Check KUBECONFIG and its context.`,
      );
    try {
      if (this.description === undefined) {
        const { gitVersion } = await cluster.call(cluster.client.VersionApi, (api) => api.getCode());
        await assertRights(cluster, this.settings.registry !== undefined);
        this.description = `Kubernetes ${gitVersion.replace(/^v/, '')} at ${cluster.server}, namespace ${cluster.namespace}`;
      }
    } catch (error) {
      throw error instanceof ApiError ? unreachable(error.message) : error;
    }
    const trouble = (await this.started)?.pods.trouble;
    if (trouble !== undefined) throw unreachable(trouble);
    return this.description;
  }

  gaps({
    environment: { dir, image, hasDockerfile, composeFile, gpus, gpuTypes },
  }: SandboxSpec['task']): Gaps {
    const isBuilt = image === undefined && composeFile === undefined;
    return {
      refused: named({
        'a task with neither environment/Dockerfile nor environment.docker_image': isBuilt && !hasDockerfile,
        'environment/Dockerfile without --image-registry':
          isBuilt && hasDockerfile && this.settings.registry === undefined,
      }),
      ignored: named({
        'environment.gpu_types': gpus && gpuTypes.length > 0,
        'USER for an ENTRYPOINT, which runs as root':
          isBuilt && startsAsUser(readText(join(dir, 'Dockerfile')) ?? ''),
      }),
    };
  }

  async create(spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    if (this.recordOf(spec)) return this.open(spec);
    const live = await untilAborted(this.live(), signal);
    mkdirSync(folderOf(this.root, spec), { recursive: true, mode: 0o700 });
    for (let launches = 1; ; launches++) {
      try {
        return await this.start(live, spec, signal);
      } catch (error) {
        const isWanted = existsSync(folderOf(this.root, spec)) && Date.now() < spec.expiresAt - 5000;
        if (!(error instanceof SandboxLostError) || !isWanted || launches === LAUNCHES) throw error;
        await this.removePod(spec);
      }
    }
  }

  open(ref: SandboxRef): Promise<RunnerSandbox> {
    const name = podName(this.options.hostId, ref);
    return this.connections.open(name, async () => {
      const { pods } = await this.live();
      const followed = await pods.find(name);
      if (!followed || followed.uid !== (this.recordOf(ref)?.uid ?? followed.uid))
        throw new SandboxLostError(`pod ${name} no longer exists`);
      return this.backendOf(pods, followed, ref);
    });
  }

  async list(trialId?: string): Promise<SandboxRef[]> {
    const watched = (await this.live()).pods.all.map(({ pod }) => ({
      trialId: pod.metadata?.annotations?.[LABEL.trial] ?? '',
      role: pod.metadata?.annotations?.[LABEL.role] ?? '',
    }));
    const refs = [...watched, ...listFolders(this.root)].filter(
      (ref) => ref.trialId === (trialId ?? ref.trialId),
    );
    return [...new Map(refs.map((ref) => [folderOf('', ref), ref])).values()];
  }

  async destroy(ref: SandboxRef): Promise<void> {
    await this.removePod(ref);
    rmSync(folderOf(this.root, ref), { recursive: true, force: true });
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

  private get imageLedger(): string {
    return join(this.options.dataDir, 'images');
  }

  /** The watch starts with the first sandbox that is asked about, so a check leaves nothing running. */
  private live(): Promise<Live> {
    const { hostId } = this.options;
    const { registry, urgentClass } = this.settings;
    return (this.started ??= this.cluster()
      .then(async (cluster) => {
        const pods = await Pods.watch(cluster, hostSelector(hostId));
        const builds =
          registry === undefined ? undefined : new Builds(cluster, hostId, registry, this.builder);
        return {
          pods,
          builds,
          launcher: new Launcher(pods, { hostId, template: this.template, urgentClass }),
        };
      })
      .catch((error: unknown) => {
        this.started = undefined;
        throw error;
      }));
  }

  private async start(live: Live, spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    const followed = await this.launch(live, spec, signal);
    const backend = (): Promise<PodBackend> => Promise.resolve(this.backendOf(live.pods, followed, spec));
    let sandbox: RunnerSandbox | undefined;
    try {
      const opened = (sandbox = await this.connections.open(followed.name, backend));
      const is_exposed = await untilAborted(this.furnish(opened, spec, signal), signal);
      writeOnce(this.recordFile(spec), JSON.stringify({ version: 1, uid: followed.uid, is_exposed }));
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
    if (image !== undefined) return launcher.launch(spec, image, signal);
    if (!builds) throw new TrialError('task', 'Building environment/Dockerfile needs --image-registry.');
    for (let isRebuilt = false; ; isRebuilt = true) {
      const built = await builds.ensure(dir, signal);
      try {
        return await launcher.launch(spec, built.image, signal);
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
    await this.entrypoints.awaitHandover(sandbox, spec.task, KEEPER_ARGV, signal);
    const first = await sandbox.readFile('/proc/1/cmdline', 1000);
    return !first?.toString().startsWith(KEEPER_ARGV.join('\0'));
  }

  private backendOf(pods: Pods, followed: Followed, ref: SandboxRef): PodBackend {
    const survey = surveyOf(followed.pod);
    if (survey) return new PodBackend(pods, followed, survey, () => this.recordOf(ref)?.is_exposed ?? false);
    throw fateOf(followed, false) ?? new SandboxLostError(`pod ${followed.name} has not started`);
  }

  private async removePod(ref: SandboxRef): Promise<void> {
    const name = podName(this.options.hostId, ref);
    this.connections.close(name);
    await (await this.live()).launcher.remove(name);
  }

  private recordFile(ref: SandboxRef): string {
    return join(folderOf(this.root, ref), 'pod.json');
  }

  private recordOf(ref: SandboxRef): z.output<typeof recordSchema> | null {
    return readJson(this.recordFile(ref), recordSchema);
  }
}
