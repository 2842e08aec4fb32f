/** Puts a task in the store under its digest, so that no later edit, and no other host's copy, changes a trial. */
import { mkdir, rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { InputError } from '../../core/errors';
import type { PinnedTask } from '../../core/request';
import type { Store } from '../../store/store';
import { uploadTask, useTask } from '../../store/tasks';
import { temporaryBeside } from '../../system/files';
import { SharedWork } from '../../system/shared-work';
import { copyOf } from './cache';
import { assertUnchanged, TaskContents, type Content } from './content';
import { taskDirIn } from './find';

const TRIES = 3;

export class TaskPins {
  private readonly uploads = new SharedWork<void>();
  private readonly contents: TaskContents;

  constructor(
    private readonly store: Store,
    private readonly dataDir: string,
  ) {
    this.contents = new TaskContents(dataDir);
  }

  /** Throws an InputError if the task's files cannot be read. */
  async pin(dir: string): Promise<PinnedTask> {
    for (let tries = 1; ; tries++) {
      try {
        const content = await this.contents.of(dir);
        await this.uploads.join(content.sha256, new AbortController().signal, () => this.keep(content));
        return { sha256: content.sha256, dir };
      } catch (error) {
        // An edit may have been under way.
        if (!(error instanceof InputError) || tries === TRIES) throw error;
        await sleep(100 * tries);
      }
    }
  }

  /** The task of this name, if this process has it and can read it. If nobody can, the host that admits the trial says why. */
  async pinNamed(tasksDir: string | undefined, name: string): Promise<PinnedTask | undefined> {
    try {
      return await this.pin(taskDirIn(tasksDir, name));
    } catch (error) {
      if (error instanceof InputError) return undefined;
      throw error;
    }
  }

  private async keep(content: Content): Promise<void> {
    if (await useTask(this.store, content.sha256)) return;
    // Among the copies, where retention finds what a crash leaves.
    const archive = temporaryBeside(copyOf(this.dataDir, content.sha256));
    await mkdir(dirname(archive), { recursive: true });
    try {
      await content.files.pack(archive).finally(() => assertUnchanged(content));
      await uploadTask(this.store, content.sha256, archive);
    } finally {
      await rm(archive, { force: true });
    }
  }
}
