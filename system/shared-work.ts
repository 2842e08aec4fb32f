import type { Limit } from 'p-limit';

interface Job<T> {
  result: Promise<T>;
  controller: AbortController;
  waiters: number;
}

/** Rejects when the signal aborts. The work itself is not stopped. */
export async function untilAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  let abort = (): void => undefined;
  const aborted = new Promise<never>((_resolve, reject) => (abort = () => reject(signal.reason as Error)));
  if (signal.aborted) abort();
  signal.addEventListener('abort', abort);
  try {
    return await Promise.race([aborted, work]);
  } finally {
    signal.removeEventListener('abort', abort);
  }
}

/** Runs a job once for all who want it at the same time, and aborts it when the last of them gives up. */
export class SharedWork<T> {
  private readonly jobs = new Map<string, Job<T>>();

  async join(key: string, signal: AbortSignal, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    let job = this.jobs.get(key);
    if (!job) {
      const controller = new AbortController();
      job = { result: work(controller.signal), controller, waiters: 0 };
      this.jobs.set(key, job);
    }
    job.waiters++;
    try {
      return await untilAborted(job.result, signal);
    } finally {
      if (--job.waiters === 0) {
        this.jobs.delete(key);
        job.controller.abort();
      }
    }
  }
}

/** Runs a job once for all who ask while the last one is under way. So each gets a result that was begun after they asked. */
export class FreshWork<T> {
  private readonly running = new Map<string, Promise<unknown>>();
  private readonly waiting = new Map<string, Promise<T>>();

  join(key: string, work: () => Promise<T>): Promise<T> {
    const earlier = this.running.get(key);
    if (!earlier) {
      const result = work().finally(() => this.running.delete(key));
      this.running.set(
        key,
        result.catch(() => undefined),
      );
      return result;
    }
    const next =
      this.waiting.get(key) ??
      earlier.then(() => {
        this.waiting.delete(key);
        return this.join(key, work);
      });
    this.waiting.set(key, next);
    return next;
  }
}

/** Work that hangs must not hold up the line for good. */
const LONGEST_TURN_MS = 30_000;

/** Runs `work` when `limit` has room. An abort ends the wait, but not work that has begun. */
export async function inTurn<T>(limit: Limit, signal: AbortSignal, work: () => Promise<T>): Promise<T> {
  let release = (): void => undefined;
  const released = new Promise<void>((resolve) => (release = resolve));
  const turn = new Promise<void>((resolve) => {
    void limit(() => {
      resolve();
      return released;
    });
  });
  let overdue: NodeJS.Timeout | undefined;
  try {
    await untilAborted(turn, signal);
    overdue = setTimeout(release, LONGEST_TURN_MS);
    return await work();
  } finally {
    clearTimeout(overdue);
    release();
  }
}
