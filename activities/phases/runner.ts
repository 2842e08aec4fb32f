import { ApplicationFailure, Context } from '@temporalio/activity';
import type { Logger } from 'pino';
import { clip, InputError, messageOf, TrialError, type ErrorKind } from '../../core/errors';
import type { Place } from '../../core/pool';
import type { Retry } from '../../core/result';
import { DamagedError } from '../../core/stored';
import type { Reply } from '../../core/trajectory';
import type { Store } from '../../store/store';
import type { SandboxProvider } from '../sandbox/sandbox';
import { FencedError } from '../state/fence';
import type { Lease } from '../state/lease';
import type { PhaseOutcome } from '../state/outcomes';
import { inTermsOfSource } from '../task/cache';
import { WorkAhead } from './ahead';
import type { PhaseContext } from './context';
import { Doings } from './doings';
import { heartbeating } from './heartbeat';
import { Job } from './job';

/** Waits before the retries of a phase that threw. A lost worker or a Temporal outage uses none of them up. */
export const FAULT_DELAYS_MS = [250, 1000, 2000, 4000, 8000];

export interface Phase<T> {
  name: string;
  /** What a fault that outlasts its retries is blamed on. */
  kind: ErrorKind;
  deadlineAt: number;
  work(context: PhaseContext): Promise<T>;
}

type OwnAttempt = Pick<PhaseContext, 'attempt' | 'assertCurrent' | 'faults' | 'deadlineAt'>;

/** Hears of these as they happen. */
export interface Observer {
  retried(retry: Retry): void;
  sampled(usage: Reply['usage'], seconds: number): void;
}

/**
 * Runs the phases of this host's trials so that Temporal may retry them freely:
 * - a phase's outcome is kept on disk, and a later attempt gets the same one;
 * - an attempt that finds the phase running in this process joins it, so a missed heartbeat interrupts nothing;
 * - otherwise it fences all earlier attempts before it starts.
 */
export class PhaseRunner {
  private readonly jobs = new Map<string, Job>();
  private readonly ahead = new WorkAhead();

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

  /** The calls of the policy that these trials have under way. */
  callsOf(isWanted: (lease: Lease) => boolean): number {
    const doings = new Set(this.jobsOf(isWanted).map((job) => job.doings));
    return [...doings].reduce((sum, { callsUnderWay }) => sum + callsUnderWay, 0);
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
    const jobs = this.jobsOf(({ name }) => !lease || name === lease.name);
    for (const job of jobs) job.controller.abort();
    await Promise.allSettled(jobs.map((job) => job.outcome));
  }

  private jobsOf(isWanted: (lease: Lease) => boolean): Job[] {
    return [...this.jobs.values(), ...this.ahead.running()].filter((job) => isWanted(job.lease));
  }

  private attemptAt(
    { fence, outcomes }: Lease,
    { name, deadlineAt }: Pick<Phase<unknown>, 'name' | 'deadlineAt'>,
    attempt: number,
    job: Job,
  ): OwnAttempt {
    const assertCurrent = (): void => {
      job.controller.signal.throwIfAborted();
      fence.assertCurrent(name, attempt);
    };
    return { attempt, assertCurrent, faults: outcomes.countFaults(name), deadlineAt };
  }

  private async execute<T>(lease: Lease, phase: Phase<T>, attempt: number, job: Job): Promise<PhaseOutcome> {
    const { outcomes, fence } = lease;
    const known = outcomes.of(phase.name);
    if (known) return known;

    const own = this.attemptAt(lease, phase, attempt, job);
    const { assertCurrent, faults } = own;
    let outcome: PhaseOutcome;
    try {
      fence.claim(phase.name, attempt);
      outcome = { value: await phase.work(this.contextOf(lease, job, own)) };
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

  private contextOf(lease: Lease, job: Job, own: OwnAttempt): PhaseContext {
    const { version, trial, run_id, attempt, temporal, secret, ...terms } = lease.data;
    const runAhead: PhaseContext['runAhead'] = (name, work) =>
      this.ahead.begin(lease, name, (ahead) => {
        const first = this.attemptAt(lease, { name: ahead.name, deadlineAt: own.deadlineAt }, 1, ahead);
        return work(this.contextOf(lease, ahead, first)).catch((error: unknown) =>
          this.log.debug({ trial: lease.id, step: ahead.name }, messageOf(error)),
        );
      });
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
      ...(own.attempt === 1 && { runAhead }),
      takeAhead: (name) => this.ahead.take(lease, name, job),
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
