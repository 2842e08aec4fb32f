import { rmSync } from 'node:fs';
import { join } from 'node:path';
import type { z } from 'zod';
import { listDir, readIntact, writeOnce } from '../../system/files';

/**
 * A lease's folder. No code outside `state/` names a file in it.
 *
 *   lease.json                         lease.ts
 *   claim-PHASE.N, closed              fence.ts
 *   journal.N                          journal.ts
 *   outcome-PHASE, fault-PHASE.N,
 *   retries.jsonl                      outcomes.ts
 *   checkpoints/                       spool.ts
 *   the rest                           markers.ts
 *
 * A file that is empty or plain text has the version of its lease.
 */
export class Folder {
  constructor(
    readonly dir: string,
    /** Which of the task's steps is being worked on. Each has commands and records of its own. */
    readonly taskStep = 0,
  ) {}

  at(taskStep: number): Folder {
    return new Folder(this.dir, taskStep);
  }

  /** A name that no other task step has. */
  scoped(name: string): string {
    return this.taskStep === 0 ? name : `${name}-step${this.taskStep + 1}`;
  }

  path(file: string): string {
    return join(this.dir, file);
  }

  /** None, once the lease has been freed. */
  files(): string[] {
    return listDir(this.dir);
  }

  /** The numbers N for which a file `<prefix>.N` exists, in order. */
  numbered(prefix: string, files = this.files()): number[] {
    return files
      .filter((name) => name.startsWith(`${prefix}.`))
      .map((name) => Number(name.slice(prefix.length + 1)))
      .sort((a, b) => a - b);
  }

  /** The first value that was kept under this name: an earlier attempt's, else `value`. */
  keep<S extends z.ZodType>(file: string, schema: S, value: z.output<S>): z.output<S> {
    const path = this.path(file);
    if (writeOnce(path, JSON.stringify(value))) return value;
    const first = readIntact(path, schema);
    if (first !== null) return first;
    rmSync(path, { force: true });
    return this.keep(file, schema, value);
  }
}

/** The lines of an append-only file, without one that a crash cut short. */
export const wholeLines = (text: string | null): string[] => (text ?? '').split('\n').slice(0, -1);
