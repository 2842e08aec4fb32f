import { appendFileSync } from 'node:fs';
import { open, rm, type FileHandle } from 'node:fs/promises';
import { z } from 'zod';
import { entrySchema, type Entry, type EntryData } from '../../core/trajectory';
import { readText, writeAtomic } from '../files';
import { wholeLines, type Lease } from '../slots/lease';
import type { StepContext } from '../steps';

const headerSchema = z.object({ version: z.literal(1) });
const HEADER: z.output<typeof headerSchema> = { version: 1 };

/**
 * These can be had again, from the entries before or the sandbox's records, so they share the next entry's sync.
 * Only a power cut loses what is written and not synced.
 */
const RECOVERABLE: Entry['type'][] = ['messages', 'command', 'snapshot'];

const line = (value: unknown): string => `${JSON.stringify(value)}\n`;

/** What the latest attempt at the lease's task step has recorded. Null if there has been none. */
function readStep(lease: Lease): Entry[] | null {
  const name = lease.scoped('journal');
  const attempt = lease.numbered(name).at(-1);
  if (attempt === undefined) return null;
  const text = readText(lease.path(`${name}.${attempt}`));
  // A new attempt has just replaced it.
  if (text === null) return readStep(lease);
  const [header = '', ...lines] = wholeLines(text);
  headerSchema.parse(JSON.parse(header));
  return lines.map((entry) => entrySchema.parse(JSON.parse(entry)));
}

/** What the task's steps before `end` have recorded. */
function readSteps(lease: Lease, end: number): Entry[] {
  const steps: Entry[][] = [];
  while (steps.length < end) {
    const entries = readStep(lease.at(steps.length));
    if (!entries) break;
    steps.push(entries);
  }
  return steps.flat();
}

export const readJournal = (lease: Lease): Entry[] => readSteps(lease, Infinity);

/**
 * The agent loop's memory. A retry runs the loop from its start, and gets recorded entries back instead of redoing them.
 *
 * Each attempt claims the step, then copies the journal to a file of its own. A writer checks the claim after each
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
    private readonly context: StepContext,
  ) {
    this.entries = [...earlier];
    this.earlierMs = earlier.reduce((sum, entry) => sum + entry.elapsed_ms, 0);
  }

  static async open(context: StepContext): Promise<Journal> {
    const { lease, attempt } = context;
    const name = lease.scoped('journal');
    const recorded = readStep(lease) ?? [];
    const path = lease.path(`${name}.${attempt}`);
    await writeAtomic(path, [HEADER, ...recorded].map(line).join(''));
    context.assertCurrent();
    for (const earlier of lease.numbered(name))
      if (earlier < attempt) await rm(lease.path(`${name}.${earlier}`), { force: true });
    return new Journal(readSteps(lease, lease.taskStep), recorded, await open(path, 'a'), context);
  }

  /** How an earlier attempt ended the loop, if it did. */
  get end(): EntryData['end'] | undefined {
    const last = this.recorded.at(-1);
    return last?.type === 'end' ? last.data : undefined;
  }

  /** Whether the next entry is the first that this attempt has to produce. An earlier attempt may have begun it. */
  get isResuming(): boolean {
    return this.context.attempt > 1 && this.entries.length === this.earlier.length + this.recorded.length;
  }

  /** The next entry: the recorded one if there is one, else what `produce` gives, once that is written. */
  async next<T extends Entry['type']>(
    type: T,
    turn: number,
    produce: () => Promise<{ data: EntryData[T]; elapsedMs?: number }>,
  ): Promise<EntryData[T]> {
    let entry = this.recorded[this.entries.length - this.earlier.length];
    if (!entry) {
      this.context.assertCurrent();
      const { data, elapsedMs = 0 } = await produce();
      entry = { type, turn, elapsed_ms: Math.round(elapsedMs * 10) / 10, data } as Entry;
      appendFileSync(this.file.fd, line(entry));
      if (!RECOVERABLE.includes(type)) await this.file.datasync();
      this.context.assertCurrent();
    } else if (entry.type !== type || entry.turn !== turn) {
      throw new Error(
        `The journal has the ${entry.type} of turn ${entry.turn} where the ${type} of turn ${turn} is due`,
      );
    }
    this.entries.push(entry);
    this.elapsedMs += entry.elapsed_ms;
    return entry.data as EntryData[T];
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
