import { mkdir, readdir, rename, rm, stat, utimes } from 'node:fs/promises';
import { join } from 'node:path';
import { clip, codeOf, InputError } from '../../core/errors';
import type { PinnedTask } from '../../core/origin';
import { passOver } from '../../core/stored';
import type { Store } from '../../store/store';
import { downloadTask, removeTask } from '../../store/tasks';
import { FileSet } from '../../system/file-set';
import { nullIfMissing, renameUnlessThere, temporaryBeside } from '../../system/files';
import { FreshWork } from '../../system/shared-work';
import { TaskContents } from './content';

export const copyOf = (dataDir: string, sha256: string): string => join(dataDir, 'pinned-tasks', sha256);

/** This host's copies of pinned tasks. Each is a folder that appears whole, and is checked at each use. */
export class TaskCache {
  private readonly work = new FreshWork<void>();
  private readonly root: string;
  private readonly contents: TaskContents;

  constructor(
    private readonly store: Store,
    dataDir: string,
  ) {
    this.root = copyOf(dataDir, '');
    this.contents = new TaskContents(dataDir);
  }

  /** The task's folder, once it is here. Throws an InputError if the store does not have that content. */
  async fetch(sha256: string): Promise<string> {
    if (!/^[\da-f]{64}$/.test(sha256)) throw new InputError(`"${clip(sha256, 100)}" is not a task's digest.`);
    const [dir, now] = [join(this.root, sha256), new Date()];
    await this.work.join(sha256, async () => {
      const isHere = (await utimes(dir, now, now).catch(nullIfMissing)) !== null;
      const content = isHere ? await this.contents.of(dir).catch(passOver(() => undefined)) : null;
      if (content?.sha256 !== sha256) await this.download(sha256, dir, isHere);
    });
    return dir;
  }

  /** `held` are the folders of the trials that have a slot. */
  async prune(unusedSince: number, held: string[]): Promise<number> {
    let removed = 0;
    // Hidden entries too: they are what a crash left.
    for (const name of (await readdir(this.root).catch(nullIfMissing)) ?? []) {
      const dir = join(this.root, name);
      const usedAt = (await stat(dir).catch(nullIfMissing))?.mtimeMs ?? Infinity;
      if (usedAt >= unusedSince || held.includes(dir)) continue;
      const discarded = temporaryBeside(dir);
      await rename(dir, discarded).catch(nullIfMissing);
      await rm(discarded, { recursive: true, force: true });
      removed++;
    }
    return removed;
  }

  private async download(sha256: string, dir: string, isDamaged: boolean): Promise<void> {
    const archive = await downloadTask(this.store, sha256);
    if (!archive) throw new InputError(`${this.store.location} no longer has the pinned task ${sha256}.`);
    const draft = temporaryBeside(dir);
    await mkdir(this.root, { recursive: true });
    try {
      const files = await FileSet.unpack(archive, draft).catch((error: unknown) => {
        // The disk's and the network's errors have a code, and are worth another try.
        if (codeOf(error) !== undefined) throw error;
      });
      if ((await files?.hash()) !== sha256) {
        await removeTask(this.store, sha256);
        throw new InputError(
          `The pinned task ${sha256} in ${this.store.location} was damaged, and has been removed. The next submission pins it again.`,
        );
      }
      // A damaged copy may be mounted in a sandbox, so `prune` removes it later.
      if (isDamaged) await rename(dir, temporaryBeside(dir)).catch(nullIfMissing);
      await renameUnlessThere(draft, dir);
    } finally {
      await rm(draft, { recursive: true, force: true });
    }
  }
}

/** A message that names a host's copy of a task is of no use to whoever must mend the task. */
export const inTermsOfSource = (message: string, copy: string, pinned: PinnedTask | undefined): string =>
  pinned ? message.replaceAll(copy, () => pinned.dir) : message;
