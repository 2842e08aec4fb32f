import { ApplicationFailure, Context } from '@temporalio/activity';
import { EventEmitter, once } from 'node:events';
import type { Logger } from 'pino';
import { HEARTBEAT_TIMEOUT_MS } from '../../core/deadlines';
import { clip, InputError, messageOf, TrialError, type ErrorKind } from '../../core/errors';
import type { Place } from '../../core/pool';
import type { Retry } from '../../core/result';
import { DamagedError } from '../../core/stored';
import type { Reply } from '../../core/trajectory';
import type { Store } from '../../store/store';
import { untilAborted } from '../../system/shared-work';
import type { SandboxProvider } from '../sandbox/sandbox';
import { FencedError } from '../state/fence';
import type { Lease } from '../state/lease';
import type { PhaseOutcome } from '../state/outcomes';
import { inTermsOfSource } from '../task/cache';
import type { PhaseContext } from './context';
import { Doings } from './doings';
import { heartbeating } from './heartbeat';

/** Waits before the retries of a phase that threw. A lost worker or a Temporal outage uses none of them up. */
export const FAULT_DELAYS_MS = [250, 1000, 2000, 4000, 8000];
/** For this many heartbeat timeouts, work goes on after Temporal has given up on its attempt, for the next to take it over. */
const LINGER_TIMEOUTS = 3;

export interface Phase<T> {
  name: string;
  /** What a fault that outlasts its retries is blamed on. */
  kind: ErrorKind;
  deadlineAt: number;
  work(context: PhaseContext): Promise<T>;
}

/** Hears of these as they happen. */
export interface Observer {
  retried(retry: Retry): void;
  sampled(usage: Reply['usage'], seconds: number): void;
}

/** One execution of a phase. Several of Temporal's attempts may attend it in turn. */
class Job {
  readonly controller = new AbortController();
  readonly outcome: Promise<PhaseOutcome>;
  private readonly events = new EventEmitter();
  private attendants = 0;
  private linger?: NodeJS.Timeout;

  constructor(
    readonly lease: Lease,
    readonly name: string,
    readonly doings: Doings,
    start: (job: Job) => Promise<PhaseOutcome>,
  ) {
    this.outcome = start(this).finally(() => clearTimeout(this.linger));
  }

  get isAttended(): boolean {
    return this.attendants > 0;
  }

  async attend({ cancellationSignal: cancelled, info }: Context): Promise<PhaseOutcome> {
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
 * Runs the phases of this host's trials so that Temporal may retry them freely:
 * - a phase's outcome is kept on disk, and a later attempt gets the same one;
 * - an attempt that finds the phase running in this process joins it, so a missed heartbeat interrupts nothing;
 * - otherwise it fences all earlier attempts before it starts.
 */
export class PhaseRunner {
  private readonly jobs = new Map<string, Job>();

  constructor(
    private readonly store: Store,
    private readonly providerOf: (place: Place) => SandboxProvider,
    private readonly log: Logger,
    private readonly observer: Observer,
  ) {}

  async run<T>(lease: Lease, phase: Phase<T>): Promise<T> {
    const context = Context.current();
    const { attempt } = context.info;
    const cause =
      attempt > 1
        ? (lease.outcomes.faultOf(phase.name, attempt - 1) ??
          'the worker or its link to Temporal was interrupted')
        : undefined;
    if (cause !== undefined) this.noteRetry(lease, { step: phase.name, attempt, cause });
    const key = `${lease.name}/${phase.name}`;
    const job =
      this.jobs.get(key) ??
      new Job(lease, phase.name, new Doings(phase.name, cause), (started) =>
        this.execute(lease, phase, attempt, started).finally(() => this.jobs.delete(key)),
      );
    this.jobs.set(key, job);

    const { value, error } = await heartbeating(
      () => job.attend(context),
      () => job.doings.brief,
    ).catch((thrown: unknown) => {
      if (!context.cancellationDetails?.workerShutdown && !context.cancellationDetails?.cancelRequested)
        throw thrown;
      job.controller.abort();
      throw context.cancellationDetails.cancelRequested
        ? thrown
        : ApplicationFailure.create({ message: 'The worker stopped', category: 'BENIGN' });
    });
    if (error)
      throw ApplicationFailure.nonRetryable(error.message, error.kind, ...(error.loss ? [error.loss] : []));
    return value as T;
  }

  /** The names of the leases with a phase whose heartbeats Temporal accepts, which it stops doing when a workflow closes. */
  attended(): Set<string> {
    return new Set([...this.jobs.values()].filter((job) => job.isAttended).map((job) => job.lease.name));
  }

  /** The phases that this process is running. */
  running(): { lease: Lease; name: string; doings: Doings }[] {
    return [...this.jobs.values()];
  }

  /** Makes `error` the outcome of a phase that is running. Temporal's next attempt at it finds that. */
  end(lease: Lease, name: string, error: NonNullable<PhaseOutcome['error']>): void {
    lease.outcomes.settle(name, { error });
    this.jobs.get(`${lease.name}/${name}`)?.controller.abort();
  }

  private noteRetry(lease: Lease, retry: Retry): void {
    lease.outcomes.noteRetry(retry);
    this.observer.retried(retry);
    this.log.warn({ trial: lease.id, ...retry }, 'retrying');
  }

  /** Aborts the phases of one trial, or of all, and waits until they have ended. */
  async stop(lease?: Lease): Promise<void> {
    const jobs = [...this.jobs.values()].filter((job) => !lease || job.lease.name === lease.name);
    for (const job of jobs) job.controller.abort();
    await Promise.allSettled(jobs.map((job) => job.outcome));
  }

  private async execute<T>(lease: Lease, phase: Phase<T>, attempt: number, job: Job): Promise<PhaseOutcome> {
    const { outcomes, fence } = lease;
    const known = outcomes.of(phase.name);
    if (known) return known;

    const { signal } = job.controller;
    const faults = outcomes.countFaults(phase.name);
    const assertCurrent = (): void => {
      signal.throwIfAborted();
      fence.assertCurrent(phase.name, attempt);
    };
    let outcome: PhaseOutcome;
    try {
      fence.claim(phase.name, attempt);
      outcome = {
        value: await phase.work(
          this.contextOf(lease, job, { attempt, assertCurrent, faults, deadlineAt: phase.deadlineAt }),
        ),
      };
    } catch (error) {
      // What a superseded attempt ran into is no fault of the trial's.
      asInterruption(assertCurrent);
      const message = clip(inTermsOfSource(messageOf(error), lease.data.task_dir, lease.data.pinned));
      const delayMs = FAULT_DELAYS_MS[faults];
      this.log.warn({ trial: lease.id, step: phase.name, attempt }, message);
      if (error instanceof TrialError)
        outcome = { error: { kind: error.kind, message, loss: error.loss?.cause } };
      else if (error instanceof DamagedError) outcome = { error: { kind: 'host_lost', message } };
      else if (error instanceof InputError) outcome = { error: { kind: 'task', message } };
      else if (delayMs === undefined) outcome = { error: { kind: phase.kind, message } };
      else {
        outcomes.noteFault(phase.name, attempt, clip(message, 300));
        throw ApplicationFailure.create({ message, nextRetryDelay: delayMs });
      }
    }
    asInterruption(assertCurrent);
    return outcomes.settle(phase.name, outcome);
  }

  private contextOf(
    lease: Lease,
    job: Job,
    own: Pick<PhaseContext, 'attempt' | 'assertCurrent' | 'faults' | 'deadlineAt'>,
  ): PhaseContext {
    const { version, trial, run_id, attempt, temporal, secret, ...terms } = lease.data;
    return {
      ...own,
      ...terms,
      trialId: lease.id,
      taskStep: lease.taskStep,
      markers: lease.markers,
      store: this.store,
      provider: this.providerOf(terms.pool),
      signal: job.controller.signal,
      commandId: (label) => lease.commandId(label),
      wanted: () => job.wanted(),
      report: (progress) => job.doings.report(progress),
      reportWait: (wait) => job.doings.wait(wait?.why),
      countCall: (change) => void (job.doings.callsUnderWay += change),
      noteReply: (usage, ms) => this.observer.sampled(usage, ms / 1000),
      noteRetry: (retry) => {
        if (retry.step === 'policy') job.doings.retrying(retry.cause);
        this.noteRetry(lease, retry);
      },
      isClosed: () => lease.fence.isClosed,
      spool: lease.spool,
      seedJournal: (entries) => lease.seedJournal(entries),
      openJournal: () => lease.openJournal(own),
      readJournal: () => lease.readJournal(),
    };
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
