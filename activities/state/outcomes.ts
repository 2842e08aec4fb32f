import { appendFileSync } from 'node:fs';
import { z } from 'zod';
import { ERROR_KINDS, LOSS_CAUSES } from '../../core/errors';
import { retrySchema, type Retry } from '../../core/result';
import { parseIntact, versionSchema } from '../../core/stored';
import { readIntact, readText, writeOnce } from '../../system/files';
import { wholeLines, type Folder } from './folder';

const outcomeSchema = z.object({
  version: versionSchema,
  value: z.unknown().optional(),
  error: z
    .object({ kind: z.enum(ERROR_KINDS), message: z.string(), loss: z.enum(LOSS_CAUSES).optional() })
    .optional(),
});
export type PhaseOutcome = Omit<z.output<typeof outcomeSchema>, 'version'>;

const RETRIES = 'retries.jsonl';

/** How a trial's phases have ended, and what their attempts ran into on the way. */
export class Outcomes {
  constructor(private readonly folder: Folder) {}

  /** Without an intact record the phase runs again, which every phase allows. */
  of(phase: string): PhaseOutcome | null {
    return readIntact(this.folder.path(`outcome-${phase}`), outcomeSchema);
  }

  /** The first outcome stands, and is returned. */
  settle(phase: string, outcome: PhaseOutcome): PhaseOutcome {
    return this.folder.keep(`outcome-${phase}`, outcomeSchema, { version: 1, ...outcome });
  }

  countFaults(phase: string): number {
    return this.folder.numbered(`fault-${phase}`).length;
  }

  faultOf(phase: string, attempt: number): string | null {
    return readText(this.folder.path(`fault-${phase}.${attempt}`));
  }

  noteFault(phase: string, attempt: number, message: string): void {
    writeOnce(this.folder.path(`fault-${phase}.${attempt}`), message);
  }

  noteRetry(retry: Retry): void {
    appendFileSync(this.folder.path(RETRIES), `${JSON.stringify({ version: 1, ...retry })}\n`);
  }

  /** A damaged line is left out. */
  retries(): Retry[] {
    const path = this.folder.path(RETRIES);
    return wholeLines(readText(path)).flatMap((line) => parseIntact(retrySchema, line, path) ?? []);
  }
}
