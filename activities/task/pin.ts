/** Puts a task in the store under its digest, so that no later edit, and no other host's copy, changes a trial. */
import { mkdir, rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import type { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { InputError } from '../../core/errors';
import { digestIn } from '../../core/names';
import type { PinnedTask } from '../../core/origin';
import type { Store } from '../../store/store';
import { findTask, noteUpload, uploadTask, useTask } from '../../store/tasks';
import { temporaryBeside } from '../../system/files';
import { SharedWork } from '../../system/shared-work';
import { copyOf } from './cache';
import { assertUnchanged, contentOf, TaskContents, type Content } from './content';
import { taskDirIn, TaskNotFoundError } from './find';
import { loadTask, type Task } from './task';
import { unpackUpload } from './upload';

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

  /** Throws an InputError if neither the store nor `tasksDir` has a task of this name. */
  async find(tasksDir: string | undefined, name: string): Promise<PinnedTask> {
    const digest = digestIn(name);
    if (digest === undefined) return this.pin(taskDirIn(tasksDir, name));
    const sha256 = await findTask(this.store, digest);
    if (sha256 === undefined) throw new TaskNotFoundError(name, 'the store does not have it. Upload it.');
    return { sha256, dir: name };
  }

  /** Throws an InputError unless the tar holds a task that loads. */
  async pinUpload(
    tar: Readable,
    check: (task: Task) => Promise<string[]>,
  ): Promise<{ sha256: string; warnings: string[] }> {
    const dir = temporaryBeside(copyOf(this.dataDir, 'upload'));
    const asUploaded = (text: string): string => text.replaceAll(`${dir}/`, '').replaceAll(dir, '.');
    await mkdir(dir, { recursive: true });
    try {
      const upload = await unpackUpload(tar, dir);
      const warnings = await check(loadTask(upload.root));
      const content = await contentOf(upload.root);
      await this.keep(content);
      await noteUpload(this.store, upload.sha256, content.sha256);
      return { sha256: content.sha256, warnings: warnings.map(asUploaded) };
    } catch (error) {
      if (error instanceof InputError) error.message = asUploaded(error.message);
      throw error;
    } finally {
      await rm(dir, { recursive: true, force: true });
    }
  }

  /** The task of this name, if this process has it and can read it. If nobody can, the host that admits the trial says why. */
  async pinNamed(tasksDir: string | undefined, name: string): Promise<PinnedTask | undefined> {
    try {
      return await this.find(tasksDir, name);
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
