/** Sends this machine's task folders to a gateway that takes uploads. */
import { openAsBlob } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { z } from 'zod';
import { assertUnchanged, contentOf } from '../../activities/task/content';
import { InputError } from '../../core/errors';
import { taskNamed } from '../../core/names';
import { plain } from '../../reports/text';

const AT_ONCE = 4;
const uploadedSchema = z.object({ task: z.string(), warnings: z.array(z.string()).default([]) });

/** `read` throws the gateway's refusal, if that is what it answered. */
type Send = (
  method: string,
  path: string,
  tar: Blob | undefined,
  signal: AbortSignal,
) => Promise<{ status: number; read: <S extends z.ZodType>(schema: S) => z.output<S> }>;

export class GatewayTasks {
  private readonly names = new Map<string, Promise<string>>();
  private readonly few = pLimit(AT_ONCE);
  private takesUploads?: Promise<boolean>;

  constructor(private readonly send: Send) {}

  /** The name by which a request gets the folder's content. Undefined if the gateway takes no uploads. */
  async nameOf(dir: string, signal: AbortSignal): Promise<string | undefined> {
    // An empty archive is a bad task to a gateway that takes them, and forbidden to any other.
    this.takesUploads ??= this.send('PUT', 'tasks', new Blob([]), signal).then(
      ({ status }) => status === 400,
    );
    if (!(await this.takesUploads)) return undefined;
    const name = this.names.get(dir) ?? this.few(() => this.upload(dir, signal));
    this.names.set(dir, name);
    return name;
  }

  private async upload(dir: string, signal: AbortSignal): Promise<string> {
    signal.throwIfAborted();
    const content = await contentOf(dir);
    const known = await this.send('GET', `tasks/${taskNamed(content.sha256)}`, undefined, signal);
    if (known.status === 200) return known.read(uploadedSchema).task;
    const scratch = await mkdtemp(join(tmpdir(), 'trialflow-upload-'));
    try {
      const tar = join(scratch, 'task.tar');
      await content.files.pack(tar).finally(() => assertUnchanged(content));
      const { task, warnings } = (await this.send('PUT', 'tasks', await openAsBlob(tar), signal)).read(
        uploadedSchema,
      );
      for (const warning of warnings) console.error(plain(`${dir}: ${warning}`));
      return task;
    } catch (error) {
      throw error instanceof InputError ? new InputError(`Cannot upload ${dir}. ${error.message}`) : error;
    } finally {
      await rm(scratch, { recursive: true, force: true });
    }
  }
}
