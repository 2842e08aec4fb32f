import { randomUUID } from 'node:crypto';
import { readdirSync, statSync } from 'node:fs';
import { mkdir, rename } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { extract, type ExtractOptions } from 'tar-fs';
import { MAX_SECONDS } from '../../../core/deadlines';
import { clip } from '../../../core/errors';
import { listDir } from '../../../system/files';
import { isAlive } from '../../../system/processes';
import { readTaskFile } from '../../task/read';
import type { Task } from '../../task/task';
import { STATE_DIR } from '../container';
import { BuildContext, ContextHashes } from '../docker/build-context';
import { removeFolder } from '../folders';
import { overlayBackend } from '../overlay/backend';
import type { Image } from '../overlay/image';
import { CONTROL_DIR, Instance } from '../overlay/instance';
import type { Launcher } from '../overlay/launcher';
import { RunnerSandbox } from '../runner-sandbox';
import { BuildError, SandboxBrokenError, type Sandbox } from '../sandbox';
import { hostFaults } from '../start-failure';
import { Build, declared } from './build';
import { expand, InstructionError, parseDockerfile, splitWords, type Instruction } from './dockerfile';
import { findSource } from './sources';
import { ImageStore } from './store';

export interface ImageOptions {
  dataDir: string;
  imagesDir?: string | undefined;
  pidsLimit: number;
}

interface Recipe {
  context: BuildContext;
  steps: Instruction[];
  globals: Record<string, string>;
  base: Image;
  /** The images that COPY --from names. */
  donors: Map<string, Image>;
}

export const readDockerfile = (dir: string): Instruction[] =>
  parseDockerfile(readTaskFile(join(dir, 'Dockerfile')));

/** Gives a task its image as folders: the prebuilt one, or its Dockerfile carried out over the one that FROM names. */
export class TaskImages {
  private readonly store: ImageStore;
  private readonly builds: string;
  private readonly hashes = new ContextHashes();

  constructor(
    private readonly launcher: Launcher,
    private readonly options: ImageOptions,
  ) {
    this.store = new ImageStore(join(options.dataDir, launcher.name, 'images'));
    this.builds = join(options.dataDir, launcher.name, 'builds');
  }

  async ensure({ dir, environment }: Task, signal: AbortSignal): Promise<Image> {
    const identities: string[] = [];
    const named = (name: string): Promise<Image> => {
      const source = findSource(name, this.options.imagesDir, dir);
      identities.push(source.identity);
      return this.store.unpacked(source, signal);
    };
    if (environment.image !== undefined) return named(environment.image);

    try {
      const steps = readDockerfile(environment.dir);
      const preamble = steps.splice(0, steps.findIndex(({ name }) => name === 'FROM') + 1);
      const globals: Record<string, string> = {
        TARGETOS: 'linux',
        TARGETARCH: process.arch.replace('x64', 'amd64'),
      };
      const [baseName = ''] = splitWords(preamble.pop()?.text ?? '');
      for (const arg of preamble) Object.assign(globals, declared(arg, globals));
      const base = await named(expand(baseName, globals));
      const donors = new Map<string, Image>();
      for (const { flags } of steps)
        if (flags.from) donors.set(flags.from, await named(expand(flags.from, globals)));
      const context = await BuildContext.read(environment.dir);
      // A layer is good only over the very folder that it was built on.
      const identity = JSON.stringify([
        await this.hashes.of(context),
        identities,
        statSync(base.root).birthtimeMs,
      ]);
      return await this.store.ensure(identity, signal, (entry, shared) =>
        this.build({ context, steps, globals, base, donors }, entry, shared),
      );
    } catch (error) {
      if (!(error instanceof InstructionError)) throw error;
      throw new BuildError(`Cannot build ${join(environment.dir, 'Dockerfile')}: ${error.message}`);
    }
  }

  /** `mounted` are the folders that sandboxes are using. */
  async prune(unusedSince: number, mounted: string[]): Promise<number> {
    // A build cleans up after a worker that dies, but not after a machine that does.
    for (const build of listDir(this.builds).map((name) => new Instance(join(this.builds, name)))) {
      const { started } = build;
      if (started && !isAlive(started.supervisor)) await build.remove();
    }
    return this.store.prune(unusedSince, mounted);
  }

  private async build(recipe: Recipe, entry: string, signal: AbortSignal): Promise<Image> {
    const { context, steps, globals, base } = recipe;
    const donors = [...recipe.donors].map(([name, { root }], index) => ({
      name,
      root,
      at: `${STATE_DIR}-from-${index}`,
    }));
    const instance = new Instance(join(this.builds, randomUUID()));
    let sandbox: RunnerSandbox | undefined;
    try {
      await instance.start(
        {
          launcher: this.launcher,
          image: base,
          // As in Docker, a task's network mode and limits bind its trials and not its build.
          network: true,
          limits: { pids: this.options.pidsLimit },
          expiresAt: Date.now() + 1000 * MAX_SECONDS,
          binds: donors.map(({ root, at }) => [root, at]),
          endsWithWorker: true,
        },
        signal,
      );
      // Links are copied as links, wherever they point. The published types lack these options.
      const options = { chown: false, umask: 0, validateSymlinks: false } as ExtractOptions;
      await pipeline(context.archive(), extract(join(instance.control, 'context'), options), { signal });
      const backend = overlayBackend(instance);
      sandbox = new RunnerSandbox({ ...backend, paths: { ...backend.paths, logs: `${STATE_DIR}/logs` } });
      await sandbox.prepare();
      const sources = new Map([
        ['', `${CONTROL_DIR}/context`],
        ...donors.map(({ name, at }) => [name, at] as const),
      ]);
      const build = new Build(sandbox, base, { globals, sources, signal });
      for (const step of steps) await build.apply(step).catch(locate(step, sandbox));
      await instance.stop();
      return { ...build.image, layer: await keepLayer(instance, entry) };
    } finally {
      sandbox?.disconnect();
      await instance.remove();
    }
  }
}

function locate({ line, name, text }: Instruction, sandbox: Sandbox): (error: unknown) => never {
  return (error) => {
    if (!(error instanceof InstructionError || error instanceof SandboxBrokenError)) throw error;
    const message = `line ${line}, ${name} ${clip(text, 200)}: ${error.message}`;
    const host = error instanceof SandboxBrokenError ? hostFaults(sandbox, error) : [];
    throw host.length > 0
      ? new Error(`Cannot build ${message}: ${host.join('; ')}`)
      : new InstructionError(message);
  };
}

async function keepLayer(instance: Instance, entry: string): Promise<string> {
  const layer = join(entry, 'layer');
  await mkdir(layer);
  await rename(join(instance.overlay, 'upper'), join(layer, 'upper'));
  for (const name of readdirSync(join(layer, 'upper')))
    if (`/${name}`.startsWith(STATE_DIR)) await removeFolder(join(layer, 'upper', name));
  return layer;
}
