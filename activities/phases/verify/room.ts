/** The time that the trial's deadline leaves a phase, less what it needs to say how far it came. */
import { MAX_SECONDS } from '../../../core/deadlines';
import type { PhaseContext } from '../context';

const SAYING_MS = { least: 1000, most: 5000 };

/** The reason with which a `Room` aborts its work. */
export class OutOfRoom extends Error {
  /** `hadMs` is the time that the verifier had, if it was running. */
  constructor(readonly hadMs = 0) {
    super("The trial's deadline came");
  }
}

export class Room {
  readonly endsAt: number;
  private readonly over = new AbortController();
  private readonly timers: NodeJS.Timeout[] = [];

  constructor(private readonly context: Pick<PhaseContext, 'deadlineAt' | 'signal'>) {
    const leftMs = context.deadlineAt - Date.now();
    this.endsAt = context.deadlineAt - Math.min(Math.max(leftMs / 8, SAYING_MS.least), SAYING_MS.most);
    this.after(this.leftMs, () => this.close());
  }

  get leftMs(): number {
    return this.over.signal.aborted ? 0 : this.endsAt - Date.now();
  }

  /** Aborts with the phase too. */
  get signal(): AbortSignal {
    return AbortSignal.any([this.context.signal, this.over.signal]);
  }

  /** Calls `ring` unless the room has closed by then. */
  after(ms: number, ring: () => void): void {
    if (ms < 1000 * MAX_SECONDS) this.timers.push(setTimeout(ring, ms));
  }

  close(): void {
    for (const timer of this.timers) clearTimeout(timer);
    this.over.abort(new OutOfRoom());
  }
}
