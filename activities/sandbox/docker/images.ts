import type Docker from 'dockerode';
import { existsSync } from 'node:fs';
import { mkdir, readFile, rm, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { digestOf } from '../../../core/digest';
import { TrialError } from '../../../core/errors';
import { listDir, nullIfMissing } from '../../files';
import { withLock } from '../../lock';
import { SharedWork } from '../../shared-work';
import type { Task } from '../../task/task';
import { withTag } from '../container';
import { BuildContext, ContextHashes } from './build-context';
import { nullOn, statusOf } from './engine';
import { follow } from './progress';

const REPOSITORY = 'trialflow-task';

/** Syntax that the classic builder does not know. */
const NEEDS_BUILDKIT =
  /^#\s*syntax\s*=|^\s*(RUN|COPY|ADD)\s+(--(mount|chmod|link|network)\b|--\S+\s+--(chmod|link)\b)|^\s*(RUN|COPY)\b.*<<-?["']?\w+["']?(\s|$)/im;

export interface Recipe {
  dir: string;
  /** Relative to `dir`. */
  dockerfile: string;
  buildargs?: Record<string, string>;
  target?: string;
}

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

  async pulled(image: string, signal: AbortSignal): Promise<string> {
    if (!(await this.exists(image)))
      await this.work.join(image, signal, (shared) => this.pull(image, shared));
    return image;
  }

  async built(recipe: Recipe, signal: AbortSignal): Promise<string> {
    const { dir, dockerfile, buildargs = {}, target } = recipe;
    if (dockerfile.startsWith('..') || !existsSync(join(dir, dockerfile)))
      throw new TrialError('task', `Cannot build ${dir}: it does not hold ${dockerfile}.`);
    const context = await BuildContext.read(dir, dockerfile);
    const hash = digestOf([await this.hashes.of(context), dockerfile, buildargs, target ?? '']).slice(0, 32);
    const name = `${REPOSITORY}:${hash}`;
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
          await this.build(context, recipe, name, shared);
        },
        shared,
      );
    });
    return name;
  }

  async prune(unusedSince: number): Promise<void> {
    for (const hash of listDir(this.ledger)) {
      const entry = join(this.ledger, hash);
      if (((await stat(entry).catch(nullIfMissing))?.mtimeMs ?? Infinity) >= unusedSince) continue;
      try {
        await this.docker.getImage(`${REPOSITORY}:${hash}`).remove().catch(nullOn(404));
        await rm(entry, { force: true });
      } catch (error) {
        // A container still uses it.
        if (statusOf(error) !== 409) throw error;
      }
    }
  }

  private async exists(name: string): Promise<boolean> {
    return (await this.docker.getImage(encodeURI(name)).inspect().catch(nullOn(404, 400))) !== null;
  }

  private async pull(image: string, abortSignal: AbortSignal): Promise<void> {
    // Without a tag the engine would pull every tag of the repository.
    const failure = await follow(this.docker.pull(withTag(image), { abortSignal }), abortSignal);
    if (failure === undefined) return;
    const message = `Cannot pull ${image}: ${failure}. Check the image's name, or pull it with "docker pull" first.`;
    // A registry's hiccup or rate limit is worth the step's retries.
    if (/not found|denied|unauthorized|invalid reference|unknown|no such host/i.test(failure))
      throw new TrialError('task', message);
    throw new Error(message);
  }

  private async build(
    context: BuildContext,
    { dir, ...options }: Recipe,
    name: string,
    abortSignal: AbortSignal,
  ): Promise<void> {
    const dockerfile = join(dir, options.dockerfile);
    const version = NEEDS_BUILDKIT.test(await readFile(dockerfile, 'utf8')) ? '2' : '1';
    // On an engine started with --bridge=none the classic builder goes without a network, but BuildKit must be told to.
    const offline = version === '2' && !(await this.docker.getNetwork('bridge').inspect().catch(nullOn(404)));
    const started = this.docker.buildImage(context.archive(), {
      ...options,
      t: name,
      forcerm: true,
      version,
      ...(offline && { networkmode: 'none' }),
      abortSignal,
    });
    const failure = await follow(started, abortSignal);
    if (failure !== undefined) throw new TrialError('task', `Cannot build ${dockerfile}: ${failure}`);
  }
}
