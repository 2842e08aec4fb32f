const TICK_MS = 250;
/** A longer gap between ticks means that this process was frozen or starved. */
const MAX_GAP_MS = 1000;

/** A stopwatch that leaves out time during which this process could not run, so that a freeze times nothing out. */
export class WorkClock {
  private counted = 0;
  private stalledMs = 0;
  private last = performance.now();
  private alarm?: { atMs: number; ring: () => void };
  private timer = setTimeout(() => this.tick(), TICK_MS);

  /** Nor does it count while `isStalled`, which it asks at each tick. */
  constructor(private readonly isStalled?: () => boolean) {}

  get elapsedMs(): number {
    return this.counted + Math.min(performance.now() - this.last, MAX_GAP_MS);
  }

  /** Calls `ring` once `ms` have been counted, unless the clock is stopped first. */
  after(ms: number, ring: () => void): void {
    this.alarm = { atMs: ms, ring };
    if (ms >= TICK_MS) return;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.tick(), Math.max(ms, 0));
  }

  signalAfter(ms: number): AbortSignal {
    const expiry = new AbortController();
    this.after(ms, () => expiry.abort());
    return expiry.signal;
  }

  /** The same stretch of work may have been timed elsewhere, from before this clock began. Its stalls come off that time too. */
  orLonger(timedMs: number): number {
    return Math.max(this.elapsedMs, timedMs - this.stalledMs);
  }

  stop(): number {
    clearTimeout(this.timer);
    return this.elapsedMs;
  }

  private tick(): void {
    if (this.isStalled?.()) this.stalledMs += performance.now() - this.last;
    else this.counted = this.elapsedMs;
    this.last = performance.now();
    const remaining = (this.alarm?.atMs ?? Infinity) - this.counted;
    if (remaining <= 0) this.alarm?.ring();
    else this.timer = setTimeout(() => this.tick(), Math.min(remaining, TICK_MS));
  }
}
