import type Docker from 'dockerode';
import { existsSync } from 'node:fs';
import { mkdir, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { digestOf } from '../../../core/digest';
import { listDir, nullIfMissing } from '../../../system/files';
import { withLock } from '../../../system/lock';
import { SharedWork } from '../../../system/shared-work';
import { variable } from '../../../system/variable';
import type { Task } from '../../task/task';
import { outlastingOutages } from '../registry';
import { BuildError } from '../sandbox';
import { BuildContext, ContextHashes } from './build-context';
import { nullOn, statusOf } from './engine';
import { build, pull, type Recipe } from './fetch';

const REPOSITORY = 'trialflow-task';

const ARCHITECTURES: Record<string, string> = { x86_64: 'amd64', aarch64: 'arm64' };

const defaultPlatform = (): string | undefined => variable('DOCKER_DEFAULT_PLATFORM');

/** Builds or pulls each image once, however many trials and processes want it. */
export class Images {
  private readonly work = new SharedWork<void>();
  private readonly hashes = new ContextHashes();

  constructor(
    private readonly docker: Docker,
    /** Holds a file for each image that this host built, touched at each use. */
    private readonly ledger: string,
  ) {}

  /** The name of the task's image, once the engine has it. */
  ensure({ environment: { image, dir } }: Task, signal: AbortSignal): Promise<string> {
    return image === undefined
      ? this.built({ dir, dockerfile: 'Dockerfile' }, signal)
      : this.pulled(image, signal);
  }

  async has({ environment: { image, dir } }: Task): Promise<boolean> {
    return image === undefined
      ? this.exists((await this.identify({ dir, dockerfile: 'Dockerfile' })).name)
      : this.exists(image, defaultPlatform());
  }

  async pulled(image: string, signal: AbortSignal, platform = defaultPlatform()): Promise<string> {
    if (await this.exists(image, platform)) return image;
    await this.work.join(`${image} ${platform}`, signal, (shared) =>
      outlastingOutages(() => pull(this.docker, image, platform, shared), shared),
    );
    return image;
  }

  async built(recipe: Recipe, signal: AbortSignal): Promise<string> {
    const { context, hash, name, platform } = await this.identify(recipe);
    const entry = join(this.ledger, hash);
    if (existsSync(entry)) await writeFile(entry, name);
    if (await this.exists(name)) return name;
    await this.work.join(name, signal, async (shared) => {
      await mkdir(this.ledger, { recursive: true });
      await withLock(
        join(this.ledger, `.${hash}`),
        async () => {
          if (await this.exists(name)) return;
          await writeFile(entry, name);
          await outlastingOutages(
            () => build(this.docker, name, context, { ...recipe, platform }, shared),
            shared,
          );
        },
        shared,
      );
    });
    return name;
  }

  async prune(unusedSince: number): Promise<number> {
    let removed = 0;
    for (const hash of listDir(this.ledger)) {
      const entry = join(this.ledger, hash);
      if (((await stat(entry).catch(nullIfMissing))?.mtimeMs ?? Infinity) >= unusedSince) continue;
      try {
        await this.docker.getImage(`${REPOSITORY}:${hash}`).remove().catch(nullOn(404));
        await rm(entry, { force: true });
        removed++;
      } catch (error) {
        // A container still uses it.
        if (statusOf(error) !== 409) throw error;
      }
    }
    return removed;
  }

  private async identify(
    recipe: Recipe,
  ): Promise<{ context: BuildContext; hash: string; name: string; platform: string | undefined }> {
    const { dir, dockerfile, buildargs = {}, target, platform = defaultPlatform() } = recipe;
    if (dockerfile.startsWith('..') || !existsSync(join(dir, dockerfile)))
      throw new BuildError(`Cannot build ${dir}: it does not hold ${dockerfile}.`);
    const context = await BuildContext.read(dir, dockerfile);
    const inputs = [await this.hashes.of(context), dockerfile, buildargs, target ?? ''];
    const hash = digestOf(platform ? [...inputs, platform] : inputs).slice(0, 32);
    return { context, hash, name: `${REPOSITORY}:${hash}`, platform };
  }

  private async exists(name: string, platform?: string): Promise<boolean> {
    const found = await this.docker.getImage(encodeURI(name)).inspect().catch(nullOn(404, 400));
    const wanted = platform?.split('/')[1];
    return found !== null && (!wanted || found.Architecture === (ARCHITECTURES[wanted] ?? wanted));
  }
}
