/** A trial's checkpoints on their way to the store, and what each hands on to the next. */
import { randomUUID } from 'node:crypto';
import { mkdir, rm } from 'node:fs/promises';
import { z } from 'zod';
import { checkpointSchema, positionSchema, promptingSchema } from '../../core/checkpoints';
import { listDir, readJson, readText, writeAtomic } from '../../system/files';
import type { Folder } from './folder';

const DIR = 'checkpoints';

const carrySchema = z.object({
  last: positionSchema,
  /** How many of the journal's entries the checkpoints so far hold. */
  covered: z.int(),
  /** The sandbox's list of its files at the last capture that worked. */
  listing: z.object({ name: z.string(), sum: z.string() }).optional(),
  /** The signs of life that were there before the agent acted. */
  known: z.array(z.string()),
  /** Why no later checkpoint can be exact. */
  taint: z.string().optional(),
  /** Why no later checkpoint can have files. */
  given_up: z.string().optional(),
  /** Captures in a row that ran out of time. */
  timeouts: z.int(),
  bytes: z.int(),
  prompting: promptingSchema.optional(),
});
export type Carry = z.output<typeof carrySchema>;

const spooledSchema = z.object({
  version: z.literal(1),
  carry: carrySchema,
  /** Absent for the one that was restored. Its layer names files of the spool. */
  checkpoint: checkpointSchema.optional(),
});
export type Spooled = z.output<typeof spooledSchema>;

export class Spool {
  constructor(private readonly folder: Folder) {}

  /** Tells it from any other on the host. */
  get key(): string {
    return this.folder.dir;
  }

  get latest(): Spooled | null {
    const number = this.numbers.at(-1);
    return number === undefined ? null : (this.read(number) ?? this.latest);
  }

  /** The numbers of those that are not in the store yet. None, once the lease has been freed. */
  get waiting(): number[] {
    const stored = Number(readText(this.path('stored')) ?? -1);
    return this.numbers.filter((number) => number > stored);
  }

  read(number: number): Spooled | null {
    return readJson(this.path(`taken.${number}`), spooledSchema);
  }

  path(name: string): string {
    return this.folder.path(`${DIR}/${name}`);
  }

  /** A name for a layer's file. */
  async newName(): Promise<string> {
    await this.make();
    return randomUUID();
  }

  async add(spooled: Omit<Spooled, 'version'>): Promise<void> {
    const number = (this.numbers.at(-1) ?? -1) + 1;
    await this.make();
    await writeAtomic(this.path(`taken.${number}`), JSON.stringify({ version: 1, ...spooled }));
  }

  /** Notes that the store has all up to `number`, and frees the room of those and of their layers' `files`. */
  async noteStored(number: number, files: string[]): Promise<void> {
    await writeAtomic(this.path('stored'), String(number));
    const earlier = this.numbers.filter((each) => each < number).map((each) => `taken.${each}`);
    for (const name of [...files, ...earlier]) await rm(this.path(name), { force: true });
  }

  private get numbers(): number[] {
    return this.folder.numbered('taken', listDir(this.folder.path(DIR)));
  }

  /** Not recursive, which would bring a freed lease back. */
  private async make(): Promise<void> {
    await mkdir(this.folder.path(DIR)).catch(() => undefined);
  }
}
