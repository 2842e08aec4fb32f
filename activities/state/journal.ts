import { appendFileSync } from 'node:fs';
import { open, rm, type FileHandle } from 'node:fs/promises';
import { z } from 'zod';
import { parseStored } from '../../core/stored';
import { entriesOf, entrySchema, type Entry, type EntryData } from '../../core/trajectory';
import { readText, writeAtomic } from '../../system/files';
import type { Caller } from '../sandbox/housekeeping/housekeep';
import { wholeLines, type Folder } from './folder';

const headerSchema = z.object({ version: z.literal(1) });
const HEADER: z.output<typeof headerSchema> = { version: 1 };

/**
 * These can be had again, from the entries before or the sandbox's records, so they share the next entry's sync.
 * Only a power cut loses what is written and not synced.
 */
const RECOVERABLE: Entry['type'][] = ['messages', 'request', 'order', 'command', 'snapshot'];

export type Writer = Pick<Caller, 'attempt' | 'assertCurrent'>;

const line = (value: unknown): string => `${JSON.stringify(value)}\n`;

/** What the latest attempt at the folder's task step has recorded. Null if there has been none. */
function readStep(folder: Folder): Entry[] | null {
  const name = folder.scoped('journal');
  const attempt = folder.numbered(name).at(-1);
  if (attempt === undefined) return null;
  const path = folder.path(`${name}.${attempt}`);
  const text = readText(path);
  // A new attempt has just replaced it.
  if (text === null) return readStep(folder);
  const [header = '', ...lines] = wholeLines(text);
  parseStored(headerSchema, header, path);
  return lines.map((entry) => parseStored(entrySchema, entry, path));
}

/** What the task's steps before `end` have recorded. */
function readSteps(folder: Folder, end: number): Entry[] {
  const steps: Entry[][] = [];
  while (steps.length < end) {
    const entries = readStep(folder.at(steps.length));
    if (!entries) break;
    steps.push(entries);
  }
  return steps.flat();
}

export const readJournal = (folder: Folder): Entry[] => readSteps(folder, Infinity);

/** Writes a checkpoint's entries, as if an attempt before the first had. Each task step's close with its `end`. */
export async function seedJournal(folder: Folder, entries: Entry[]): Promise<void> {
  for (let [step, from] = [0, 0]; from < entries.length; step++) {
    const to = entries.findIndex(({ type }, at) => at >= from && type === 'end') + 1 || entries.length;
    const path = folder.path(`${folder.at(step).scoped('journal')}.0`);
    await writeAtomic(path, [HEADER, ...entries.slice(from, to)].map(line).join(''));
    from = to;
  }
}

/**
 * The agent loop's memory. A retry runs the loop from its start, and gets recorded entries back instead of redoing them.
 *
 * Each attempt claims the phase, then copies the journal to a file of its own. A writer checks the claim after each
 * append and before acting on it. So either the copy has the entry, or the old writer never acts on it.
 */
export class Journal {
  /** Those of earlier task steps, then the entries that the loop has come past, recorded or new. */
  readonly entries: Entry[];
  /** The agent's time that this task step's entries used. */
  elapsedMs = 0;
  /** The agent's time that earlier task steps used. */
  readonly earlierMs: number;

  private constructor(
    readonly earlier: Entry[],
    private readonly recorded: Entry[],
    private readonly file: FileHandle,
    private readonly writer: Writer,
  ) {
    this.entries = [...earlier];
    this.earlierMs = earlier.reduce((sum, entry) => sum + entry.elapsed_ms, 0);
  }

  static async open(folder: Folder, writer: Writer): Promise<Journal> {
    const { attempt } = writer;
    const name = folder.scoped('journal');
    const recorded = readStep(folder) ?? [];
    const path = folder.path(`${name}.${attempt}`);
    await writeAtomic(path, [HEADER, ...recorded].map(line).join(''));
    writer.assertCurrent();
    for (const earlier of folder.numbered(name))
      if (earlier < attempt) await rm(folder.path(`${name}.${earlier}`), { force: true });
    return new Journal(readSteps(folder, folder.taskStep), recorded, await open(path, 'a'), writer);
  }

  /** How an earlier attempt ended the loop, if it did. */
  get end(): EntryData['end'] | undefined {
    return entriesOf(this.recorded, 'end')[0]?.data;
  }

  /** Whether it holds an entry of this type, come past or not. */
  has(type: Entry['type']): boolean {
    return [this.entries, this.recorded].some((entries) => entries.some((entry) => entry.type === type));
  }

  /** Whether the next entry is the first that this attempt has to produce. An earlier attempt may have begun it. */
  get isResuming(): boolean {
    return this.writer.attempt > 1 && this.entries.length === this.earlier.length + this.recorded.length;
  }

  /** The recorded entries that the loop has not come past. */
  get ahead(): Entry[] {
    return this.recorded.slice(this.entries.length - this.earlier.length);
  }

  /** The next entry: the recorded one if there is one, else what `produce` gives, once that is written. */
  async next<T extends Entry['type']>(
    type: T,
    turn: number,
    produce: () => Promise<{ data: EntryData[T]; elapsedMs?: number }>,
  ): Promise<EntryData[T]> {
    const upcoming = (): Entry | undefined => this.recorded[this.entries.length - this.earlier.length];
    let entry = upcoming();
    // A fork may have inherited snapshots that its own loop does not take.
    for (; entry?.type === 'snapshot' && type !== 'snapshot'; entry = upcoming()) this.entries.push(entry);
    if (!entry) {
      this.writer.assertCurrent();
      const { data, elapsedMs = 0 } = await produce();
      entry = { type, turn, elapsed_ms: Math.round(elapsedMs * 10) / 10, data } as Entry;
      appendFileSync(this.file.fd, line(entry));
      if (!RECOVERABLE.includes(type)) await this.file.datasync();
      this.writer.assertCurrent();
    } else if (entry.type !== type || entry.turn !== turn) {
      throw new Error(
        `The journal has the ${entry.type} of turn ${entry.turn} where the ${type} of turn ${turn} is due`,
      );
    }
    this.entries.push(entry);
    this.elapsedMs += entry.elapsed_ms;
    return entry.data as EntryData[T];
  }

  /** For an agent that kept running while its worker was away, and so is not run again from its start. */
  catchUp(): void {
    for (const entry of this.ahead) {
      this.entries.push(entry);
      this.elapsedMs += entry.elapsed_ms;
    }
  }

  /** Records how the loop ended, which may be before it has come past every recorded entry. */
  finish(turn: number, end: EntryData['end']): Promise<EntryData['end']> {
    this.recorded.length = 0;
    return this.next('end', turn, () => Promise.resolve({ data: end }));
  }

  close(): Promise<void> {
    return this.file.close();
  }
}
