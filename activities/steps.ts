import { ApplicationFailure, Context } from '@temporalio/activity';
import { EventEmitter, once } from 'node:events';
import type { Logger } from 'pino';
import { z } from 'zod';
import { HEARTBEAT_TIMEOUT_MS } from '../core/deadlines';
import { clip, ERROR_KINDS, InputError, messageOf, TrialError, type ErrorKind } from '../core/errors';
import { readJson, readText, writeOnce } from './files';
import { heartbeating } from './heartbeat';
import { untilAborted } from './shared-work';
import { FencedError, type Lease } from './slots/lease';

/** Waits before the retries of a step that threw. A lost worker or a Temporal outage uses none of them up. */
export const FAULT_DELAYS_MS = [250, 1000, 2000, 4000, 8000];
/** For this many heartbeat timeouts, work goes on after Temporal has given up on its attempt, for the next to take it over. */
const LINGER_TIMEOUTS = 3;

const outcomeSchema = z.object({
  value: z.unknown().optional(),
  error: z.object({ kind: z.enum(ERROR_KINDS), message: z.string() }).optional(),
});
type Outcome = z.output<typeof outcomeSchema>;

export interface StepContext {
  lease: Lease;
  attempt: number;
  /** How many earlier attempts threw. */
  faults: number;
  /** Aborts when the trial is cancelled or the worker stops. */
  signal: AbortSignal;
  /** Throws once a later attempt or cleanup has taken over. */
  assertCurrent(): void;
  /** Waits until Temporal is known to want this work, which a terminated trial never is. */
  wanted(): Promise<void>;
  /** Shown on the pending activity in Temporal's UI. */
  report(progress: object): void;
}

export interface Step<T> {
  name: string;
  /** What a fault that outlasts its retries is blamed on. */
  kind: ErrorKind;
  work(context: StepContext): Promise<T>;
}

/** One execution of a step. Several of Temporal's attempts may attend it in turn. */
class Job {
  readonly controller = new AbortController();
  readonly outcome: Promise<Outcome>;
  progress?: object;
  private readonly events = new EventEmitter();
  private attendants = 0;
  private linger?: NodeJS.Timeout;

  constructor(
    readonly leaseName: string,
    start: (job: Job) => Promise<Outcome>,
  ) {
    this.outcome = start(this).finally(() => clearTimeout(this.linger));
  }

  get isAttended(): boolean {
    return this.attendants > 0;
  }

  async attend({ cancellationSignal: cancelled, info }: Context): Promise<Outcome> {
    this.attendants++;
    clearTimeout(this.linger);
    this.events.emit('attended');
    try {
      return await untilAborted(this.outcome, cancelled);
    } finally {
      if (--this.attendants === 0 && cancelled.aborted)
        this.linger = setTimeout(
          () => this.controller.abort(),
          LINGER_TIMEOUTS * (info.heartbeatTimeoutMs ?? HEARTBEAT_TIMEOUT_MS),
        ).unref();
    }
  }

  async wanted(): Promise<void> {
    if (this.attendants === 0) await once(this.events, 'attended', { signal: this.controller.signal });
  }
}

/**
 * Runs the steps of this host's trials so that Temporal may retry them freely:
 * - a step's outcome is kept on disk, and a later attempt gets the same one;
 * - an attempt that finds the step running in this process joins it, so a missed heartbeat interrupts nothing;
 * - otherwise it fences all earlier attempts before it starts.
 */
export class Steps {
  private readonly jobs = new Map<string, Job>();

  constructor(private readonly log: Logger) {}

  async run<T>(lease: Lease, step: Step<T>): Promise<T> {
    const context = Context.current();
    const { attempt } = context.info;
    if (attempt > 1) {
      const cause =
        readText(lease.path(`fault-${step.name}.${attempt - 1}`)) ??
        'the worker or its link to Temporal was interrupted';
      lease.noteRetry({ step: step.name, attempt, cause });
    }
    const key = `${lease.name}/${step.name}`;
    const job =
      this.jobs.get(key) ??
      new Job(lease.name, (started) =>
        this.execute(lease, step, attempt, started).finally(() => this.jobs.delete(key)),
      );
    this.jobs.set(key, job);

    const { value, error } = await heartbeating(
      () => job.attend(context),
      () => job.progress,
    ).catch((thrown: unknown) => {
      if (!context.cancellationDetails?.workerShutdown && !context.cancellationDetails?.cancelRequested)
        throw thrown;
      job.controller.abort();
      throw context.cancellationDetails.cancelRequested
        ? thrown
        : ApplicationFailure.create({ message: 'The worker stopped', category: 'BENIGN' });
    });
    if (error) throw ApplicationFailure.nonRetryable(error.message, error.kind);
    return value as T;
  }

  /** The names of the leases with a step whose heartbeats Temporal accepts, which it stops doing when a workflow closes. */
  attended(): Set<string> {
    return new Set([...this.jobs.values()].filter((job) => job.isAttended).map((job) => job.leaseName));
  }

  /** Aborts the steps of one trial, or of all, and waits until they have ended. */
  async stop(lease?: Lease): Promise<void> {
    const jobs = [...this.jobs.values()].filter((job) => !lease || job.leaseName === lease.name);
    for (const job of jobs) job.controller.abort();
    await Promise.allSettled(jobs.map((job) => job.outcome));
  }

  private async execute<T>(lease: Lease, step: Step<T>, attempt: number, job: Job): Promise<Outcome> {
    const outcomeFile = lease.path(`outcome-${step.name}`);
    const known = readJson(outcomeFile, outcomeSchema);
    if (known) return known;

    const { signal } = job.controller;
    const faults = lease.numbered(`fault-${step.name}`).length;
    const assertCurrent = (): void => {
      signal.throwIfAborted();
      lease.assertCurrent(step.name, attempt);
    };
    let outcome: Outcome;
    try {
      lease.claim(step.name, attempt);
      const report = (progress: object): void => void (job.progress = progress);
      outcome = {
        value: await step.work({
          lease,
          attempt,
          faults,
          signal,
          assertCurrent,
          wanted: () => job.wanted(),
          report,
        }),
      };
    } catch (error) {
      // What a superseded attempt ran into is no fault of the trial's.
      asInterruption(assertCurrent);
      const message = clip(messageOf(error));
      const delayMs = FAULT_DELAYS_MS[faults];
      this.log.warn({ trial: lease.id, step: step.name, attempt }, message);
      if (error instanceof TrialError) outcome = { error: { kind: error.kind, message } };
      else if (error instanceof InputError) outcome = { error: { kind: 'task', message } };
      else if (delayMs === undefined) outcome = { error: { kind: step.kind, message } };
      else {
        writeOnce(lease.path(`fault-${step.name}.${attempt}`), clip(message, 300));
        throw ApplicationFailure.create({ message, nextRetryDelay: delayMs });
      }
    }
    asInterruption(assertCurrent);
    writeOnce(outcomeFile, JSON.stringify(outcome));
    return readJson(outcomeFile, outcomeSchema) ?? outcome;
  }
}

function asInterruption(assertCurrent: () => void): void {
  try {
    assertCurrent();
  } catch (error) {
    const why = error instanceof FencedError ? error.message : 'it was stopped';
    throw ApplicationFailure.create({
      message: `The attempt ended: ${why}`,
      type: 'Interrupted',
      category: 'BENIGN',
    });
  }
}
