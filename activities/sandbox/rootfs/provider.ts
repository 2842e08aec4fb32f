import { existsSync } from 'node:fs';
import { mkdir, mkdtemp } from 'node:fs/promises';
import { join } from 'node:path';
import { InputError, messageOf, TrialError } from '../../../core/errors';
import { withLock } from '../../../system/lock';
import { runProgram } from '../../../system/programs';
import type { Task } from '../../task/task';
import { Connections } from '../connections';
import { isRoot } from '../container';
import { folderOf, listFolders, removeFolder } from '../folders';
import { named, type Gaps } from '../gaps';
import { Entrypoints } from '../housekeeping/entrypoint';
import { overlayBackend } from '../overlay/backend';
import type { Image } from '../overlay/image';
import { Instance } from '../overlay/instance';
import { confine, isRootless, type Launcher } from '../overlay/launcher';
import { cgroupParents, ulimitCountsPids } from '../overlay/limits';
import { hasOwnNetwork } from '../overlay/network';
import type { RunnerSandbox } from '../runner-sandbox';
import {
  SandboxBrokenError,
  type Blueprint,
  type SandboxProvider,
  type SandboxRef,
  type SandboxSpec,
} from '../sandbox';
import { quote, sh } from '../shell';
import { startFailure } from '../start-failure';
import { unbuildable } from './dockerfile';
import { imageTools } from './sources';
import { readDockerfile, TaskImages, type ImageOptions } from './task-images';

const SHARED_NETWORK = "without slirp4netns and /dev/net/tun, trials share this machine's ports and loopback";
/** What an ENTRYPOINT gets as its arguments. The `exit` keeps the shell from becoming `sleep`, so that it can be recognised. */
const IDLE = ['sh', '-c', 'sleep infinity; exit'];
const SETUP_TIMEOUT_MS = 60_000;

/** Sandboxes with no daemon: the task's image as a folder, under an overlay, in namespaces that a launcher makes. */
export class OverlayProvider implements SandboxProvider {
  readonly features = ['own-root'] as const;
  private readonly entrypoints = new Entrypoints();
  private readonly connections = new Connections();
  private readonly images: TaskImages;
  private readonly root: string;
  private readonly reported = new Set<string>();
  private version?: string;

  constructor(
    private readonly launcher: Launcher,
    private readonly options: ImageOptions & { warn?: (message: string) => void },
  ) {
    this.root = join(options.dataDir, launcher.name, 'sandboxes');
    this.images = new TaskImages(launcher, options);
  }

  async check(): Promise<string> {
    this.version ??= await this.probe();
    const { cpu, memory, pids } = cgroupParents();
    const unlimited = named({ CPU: !cpu, memory: !memory, processes: !pids && !ulimitCountsPids() });
    const tools = imageTools();
    return [
      `${this.version}, ${isRootless() ? 'rootless' : 'as root'}`,
      ...(unlimited.length > 0 ? [`no limit on ${unlimited.join(', ')} without a cgroup`] : []),
      ...(hasOwnNetwork() ? [] : [SHARED_NETWORK]),
      tools ? `pulls images with ${tools}` : 'pulls no images without skopeo and umoci, or apptainer',
    ].join('; ');
  }

  gaps({ environment, agent, verifier }: Task): Gaps {
    const { cpu, memory, pids } = cgroupParents();
    const isBuilt = environment.image === undefined;
    return {
      refused: [
        ...named({
          'a task with neither environment/Dockerfile nor environment.docker_image':
            isBuilt && !environment.hasDockerfile,
          'agent.user, unless the worker is root': isRootless() && !isRoot(agent.user ?? ''),
          'verifier.user, unless the worker is root': isRootless() && !isRoot(verifier.user ?? ''),
        }),
        ...(isBuilt && environment.hasDockerfile ? unbuildable(readDockerfile(environment.dir)) : []),
      ],
      ignored: named({
        'environment.cpus': environment.cpus && !cpu,
        'environment.memory_mb': environment.memoryMb && !memory,
        '--pids-limit': !pids && !ulimitCountsPids(),
        [`network isolation (${SHARED_NETWORK})`]: environment.network && !hasOwnNetwork(),
      }),
    };
  }

  fetchImages({ task }: Blueprint, signal: AbortSignal): Promise<unknown> {
    return this.images.ensure(task, signal);
  }

  async create(spec: SandboxSpec, signal: AbortSignal): Promise<RunnerSandbox> {
    const { cpus, memoryMb, network, workdir } = spec.task.environment;
    this.report(this.gaps(spec.task).ignored);
    const found = await this.images.ensure(spec.task, signal);
    const image = { ...found, env: { ...found.env, ...spec.env }, workdir: workdir ?? found.workdir };
    if (isRootless() && !isRoot(image.user))
      throw new TrialError(
        'task',
        `The image's USER is ${image.user}, and the ${this.launcher.name} sandbox has only root unless the worker is root.`,
      );
    spec.onImage?.();
    const limits = { cpus, memoryMb, pids: this.options.pidsLimit };
    const binds = spec.mounts?.map(({ source, target }): [string, string] => [source, target]);
    const plan = {
      launcher: this.launcher,
      image,
      network: network === true,
      limits,
      binds,
      expiresAt: spec.expiresAt,
    };
    await this.locked(spec, async (instance) => {
      if (!instance.isRunning) await instance.start(plan, signal);
    });
    const sandbox = await this.open(spec);
    try {
      await setUp(sandbox, image, signal);
      if (image.entrypoint.length > 0) await this.entrypoints.awaitHandover(sandbox, spec.task, IDLE, signal);
    } catch (error) {
      throw error instanceof SandboxBrokenError ? startFailure(sandbox, error, "the task's image") : error;
    }
    return sandbox;
  }

  open(ref: SandboxRef): Promise<RunnerSandbox> {
    const dir = folderOf(this.root, ref);
    return this.connections.open(dir, () => Promise.resolve(overlayBackend(new Instance(dir))));
  }

  list(trialId?: string): Promise<SandboxRef[]> {
    return Promise.resolve(listFolders(this.root, trialId));
  }

  async destroy(ref: SandboxRef): Promise<void> {
    this.connections.close(folderOf(this.root, ref));
    await this.locked(ref, (instance) => instance.remove());
  }

  storagePath(): Promise<undefined> {
    return Promise.resolve(undefined);
  }

  prune(unusedSince: number): Promise<number> {
    const instances = listFolders(this.root).map((ref) => new Instance(folderOf(this.root, ref)));
    return this.images.prune(
      unusedSince,
      instances.flatMap(({ started }) => started?.imageFolders ?? []),
    );
  }

  close(): void {
    this.connections.closeAll();
  }

  private report(ignored: string[]): void {
    for (const gap of ignored.filter((name) => !this.reported.has(name))) {
      this.reported.add(gap);
      this.options.warn?.(`On this machine the ${this.launcher.name} sandbox does not enforce ${gap}`);
    }
  }

  private async locked(ref: SandboxRef, work: (instance: Instance) => Promise<void>): Promise<void> {
    const locks = join(this.root, '.locks');
    await mkdir(locks, { recursive: true });
    await withLock(folderOf(locks, ref), () => work(new Instance(folderOf(this.root, ref))));
  }

  /** Whether namespaces and an overlay in the data directory are allowed shows only by trying. */
  private async probe(): Promise<string> {
    if (process.platform !== 'linux') throw new InputError(`The ${this.launcher.name} sandbox needs Linux.`);
    const version = await this.launcher.find();
    await mkdir(this.root, { recursive: true });
    const dir = await mkdtemp(join(this.root, '.probe-'));
    try {
      const [root, system] = [join(dir, 'root'), ['/usr', '/bin', '/lib', '/lib64'].filter(existsSync)];
      for (const name of [
        'upper',
        'work',
        ...[...system, '/dev', '/proc', '/sys'].map((path) => `root${path}`),
      ])
        await mkdir(join(dir, name), { recursive: true });
      const binds = system.map((path): [string, string] => [path, path]);
      await runProgram([
        ...confine(this.launcher, { root, overlay: dir, binds, sharesNetwork: false }),
        '/bin/true',
      ]);
      return version;
    } catch (error) {
      if (error instanceof InputError) throw error;
      throw new InputError(
        `${version} cannot start a sandbox: ${messageOf(error)}. ` +
          'It needs root or user namespaces, and --data-dir on a local disk that can hold an overlay.',
      );
    } finally {
      await removeFolder(dir);
    }
  }
}

/** What Docker does as a container starts. Each command has a fixed id, so adopting a sandbox repeats none. */
async function setUp(sandbox: RunnerSandbox, image: Image, signal: AbortSignal): Promise<void> {
  const options = { env: { BASH_ENV: '' }, timeoutMs: SETUP_TIMEOUT_MS, signal };
  await sandbox.prepare();
  const script = sh`mkdir -p -- ${image.workdir}`;
  const made = await sandbox.run({ id: 'workdir', script, cwd: '/', user: sandbox.admin, ...options });
  if (made.returncode !== 0) throw new SandboxBrokenError(made.output.trim(), false);
  if (image.entrypoint.length === 0) return;
  const words = [...image.entrypoint, ...IDLE].map(quote);
  await sandbox.run({ id: 'entrypoint', script: `set -m; ${words.join(' ')} >/dev/null 2>&1 &`, ...options });
}
