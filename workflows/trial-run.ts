import {
  CancellationScope,
  CancelledFailure,
  isCancellation,
  setCurrentDetails,
  upsertMemo,
  upsertSearchAttributes,
  workflowInfo,
} from '@temporalio/workflow';
import type { Unready } from '../activities/phases/begin-step';
import type { CheckedRequest } from '../activities/phases/check';
import type { Exported, Unavailable } from '../activities/phases/snapshot';
import type { Judging, Upcoming } from '../activities/phases/verify/fresh';
import { creditedBlock } from '../core/credit/arrays';
import { agentMsIn, deadlines, type Deadlines } from '../core/deadlines';
import { TrialError, type Loss } from '../core/errors';
import type { Departure, Resumption } from '../core/moves';
import { SEARCH } from '../core/names';
import { resultOf, zeroVerdict, type Findings, type TrialIdentity, type Verdict } from '../core/outcome';
import type { Origin, PinnedTask } from '../core/origin';
import type { TrialRequest, TrialSpec } from '../core/request';
import type { TrialResult } from '../core/result';
import { queuedAttributes } from '../core/start';
import type { StepPlan } from '../core/task-steps';
import { bookkeeping, quickBookkeeping } from './bookkeeping';
import { Headway } from './headway';
import { pinTask } from './pin';
import { Stay, type HostCall } from './stay';

/** A week of waits of the default length, and well within what a history can hold. */
const MAX_REQUEUES = 2000;

/** The phases of one trial, and what they have found. */
export class TrialRun {
  readonly spec: TrialSpec;
  readonly findings: Findings = { timings: {}, retries: [] };
  readonly headway = new Headway();
  limits: Deadlines;
  /** Which of the task's [[steps]] is being worked on. */
  taskStep = 0;
  private readonly identity: TrialIdentity;
  private stay = new Stay(this);
  /** Set if the trial's error is one that a move could mend. */
  private loss?: Loss | undefined;
  private pinned?: PinnedTask | undefined;

  private constructor(
    private readonly checked: CheckedRequest,
    private readonly origin: Origin,
  ) {
    const { workflowId: id, startTime } = workflowInfo();
    const { spec, request_sha256 } = checked;
    this.spec = spec;
    this.findings.regrade_of = spec.regrade_of;
    this.findings.fork_of = spec.fork_of;
    this.identity = {
      id,
      task: spec.task,
      labels: spec.labels,
      group: origin.group ?? null,
      submitted_at: startTime.toISOString(),
      request_sha256,
    };
    this.limits = this.deadlines();
  }

  static async check(request: TrialRequest, origin: Origin): Promise<TrialRun> {
    const { workflowId, typedSearchAttributes } = workflowInfo();
    const checked = await quickBookkeeping('Check the request', (worker) =>
      worker.checkRequest(workflowId, request, origin),
    );
    // Started through Temporal's own client, the trial has none of these yet.
    if (typedSearchAttributes.get(SEARCH.status) === undefined)
      upsertSearchAttributes(queuedAttributes(checked.spec));
    return new TrialRun(checked, origin);
  }

  get id(): string {
    return this.identity.id;
  }

  get plan(): StepPlan | undefined {
    return this.stay.slot?.plan;
  }

  async acquireSlot(): Promise<void> {
    if (this.checked.cancelled) CancellationScope.current().cancel();
    const { spec, identity } = this;
    this.pinned ??= await pinTask(this.checked, this.limits);
    const [origin, stay] = [{ ...this.origin, pinned: this.pinned }, this.findings.moves?.length];
    this.findings.task_sha256 = origin.pinned?.sha256;
    const slot = await this.stay.acquire({ trial: identity, spec, origin, stay });
    if (slot.task_sha256 !== undefined) this.pinned ??= { sha256: slot.task_sha256, dir: spec.task };
    this.findings.host = slot.host;
    // A host of the first release runs its own copy.
    this.findings.task_sha256 = slot.task_sha256;
    this.limits = this.deadlines();
    this.noteAttempts(
      'acquire',
      slot.attempt,
      'the host that took the trial was interrupted, or had just filled up',
    );
    upsertSearchAttributes([
      { key: SEARCH.host, value: slot.host },
      { key: SEARCH.status, value: 'running' },
    ]);
  }

  /** Where no client waits, a wait for room on a cluster is like one for a slot: the deadline counts from its end. */
  async createSandbox(): Promise<void> {
    for (let round = 0; this.headway.resumption?.needsSandbox ?? true; round++) {
      const mayRequeue = !this.limits.has_backstop && round < MAX_REQUEUES;
      const outcome = await this.stay.phase('create', 'work', 'Create the sandbox', (host, lease) =>
        mayRequeue ? host.createSandbox(lease, this.limits, round) : host.createSandbox(lease, this.limits),
      );
      if (outcome !== 'no_room') return;
      this.limits = this.deadlines();
    }
  }

  /** Takes a fork, or a trial that has moved, to where it goes on. */
  async restoreCheckpoint(): Promise<void> {
    const { findings, headway } = this;
    const { kept = Number(this.spec.fork_of !== undefined), needsSandbox = true } = headway.resumption ?? {};
    if (kept === 0) return;
    const { taskStep, steps } = await this.stay.phase(
      'restore',
      'work',
      'Restore the checkpoint',
      (host, lease) => host.restoreCheckpoint(lease, this.limits, needsSandbox),
    );
    if (headway.hasVerdict) return;
    this.taskStep = taskStep;
    findings.steps = steps.length > 0 ? steps : undefined;
  }

  beginStep(taskStep: number): Promise<Unready | null> {
    this.taskStep = taskStep;
    return this.stay.phase('create', 'work', `Set up the task's step ${taskStep + 1}`, (host, lease) =>
      host.beginStep(lease, taskStep, this.limits),
    );
  }

  async runAgent(): Promise<void> {
    const seconds = agentMsIn(this.limits, this.taskStep) / 1000;
    const summary = `Run the ${this.spec.agent.name} agent for up to ${seconds} s`;
    const earlierSteps = this.spec.checkpoints && this.findings.steps;
    const end = await this.stay.phase('agent', 'work', summary, (host, lease) =>
      earlierSteps
        ? host.runAgent(lease, this.limits, this.taskStep, earlierSteps)
        : host.runAgent(lease, this.limits, this.taskStep),
    );
    this.headway.endedStep = this.taskStep;
    if (end.abandoned !== undefined) {
      this.findings.abort_reason = end.abandoned;
      throw new CancelledFailure(end.abandoned);
    }
    this.findings.end = end;
    if (!end.cut_short) return;
    // The work is still verified, but its verdict is not a reward.
    const message = `The trial's deadline stopped the agent short of its ${seconds} s. Raise the client's timeout, or queue fewer trials.`;
    this.findings.error = { kind: 'deadline', message };
  }

  async snapshot(): Promise<Exported | Unavailable> {
    const broken = this.findings.end?.broken;
    const patches =
      broken && !broken.usable
        ? { unavailable: `the sandbox broke: ${broken.detail}` }
        : await this.optional(
            () =>
              this.stay.phase('snapshot', 'work', 'Export the patches', (host, lease) =>
                host.snapshot(lease, this.taskStep, this.limits),
              ),
            { unlessLost: this.spec.checkpoints !== undefined },
          );
    if ('final' in patches) {
      this.findings.test_changes = patches.test_changes;
      this.findings.patch_omits = patches.patch_omits;
    } else this.findings.no_patch = patches.unavailable;
    return patches;
  }

  async verify(patches: Exported | Unavailable, upcoming: Upcoming[]): Promise<void> {
    const broken = this.findings.end?.broken;
    const zero = (detail: string): Verdict => zeroVerdict(`the sandbox broke: ${detail}`, { broken: detail });
    try {
      this.findings.verdict =
        broken && !broken.usable ? zero(broken.detail) : await this.runVerifier(patches, upcoming);
    } catch (error) {
      // A policy that breaks its sandbox must not escape its score that way.
      if (!broken || !(error instanceof TrialError) || error.kind !== 'verifier') throw error;
      this.findings.verdict = zero(broken.detail);
    }
  }

  verifyFresh(summary: string, judging: Omit<Judging, 'limits'>): Promise<Verdict> {
    const timing = judging.name === 'verifier' ? 'verify' : 'credit';
    return this.stay.phase(timing, 'work', summary, (host, lease) =>
      host.verifyFresh(lease, { ...judging, limits: this.limits }),
    );
  }

  /** For phases whose failure leaves the reward alone. */
  async optional<T>(step: () => Promise<T>, { unlessLost = false } = {}): Promise<T | Unavailable> {
    try {
      return await step();
    } catch (error) {
      if (!(error instanceof TrialError) || error.kind === 'host_lost' || (unlessLost && error.loss))
        throw error;
      return { unavailable: error.message };
    }
  }

  noteFailure(error: unknown): void {
    // A cancel can also surface as another failure, such as a dead worker's timeout.
    if (CancellationScope.current().consideredCancelled || isCancellation(error))
      this.findings.aborted = true;
    else if (error instanceof TrialError) this.noteError(error);
    else throw error;
  }

  async destroySandboxes(): Promise<void> {
    const done = await this.cleanUp('destroy', 'Destroy the sandboxes', (host, lease) =>
      host.destroySandboxes(lease),
    );
    if (!done) return;
    this.stay.isClean = true;
    this.noteAttempts('destroy', done.attempt, 'the worker was interrupted, or the engine did not answer');
    this.loss &&= { ...this.loss, turns: done.turns };
  }

  /** What a move needs to know, if the trial has lost its host or sandbox since this was last asked. */
  takeDeparture(): Departure | undefined {
    const { loss, headway, spec, findings } = this;
    this.loss = undefined;
    const earlier = (findings.moves ?? []).map(({ cause, dropped_turns }) => ({ cause, dropped_turns }));
    return (
      loss && { ...loss, earlier, endedStep: headway.endedStep, needsSandbox: headway.needsSandbox(spec) }
    );
  }

  /** Gives up the slot, and with it the error. The reaper of a host that is away finds the later stay in the memo. */
  async vacate(resumption: Resumption): Promise<void> {
    // While the old sandbox may be there, its lease keeps the trial from that host.
    if (this.stay.isClean)
      await this.cleanUp('release', 'Release the slot, to go on in another', (host, lease) =>
        host.vacateSlot(lease),
      );
    upsertMemo({ stay: this.findings.moves?.length });
    upsertSearchAttributes([
      { key: SEARCH.host, value: null },
      { key: SEARCH.status, value: 'queued' },
    ]);
    this.headway.resume(resumption);
    this.loss = this.findings.error = undefined;
    this.stay = new Stay(this);
    this.limits = this.deadlines();
  }

  async releaseSlot(): Promise<void> {
    this.findings.summary = await this.cleanUp(
      'release',
      'Store the trajectory and release the slot',
      async (host, lease) => {
        const { attempt, ...summary } = await host.releaseSlot(
          lease,
          this.identity.id,
          creditedBlock(this.findings.credit),
        );
        this.noteAttempts('release', attempt, 'the worker was interrupted, or the store did not answer');
        return summary;
      },
    );
  }

  async record(): Promise<TrialResult> {
    if (this.spec.checkpoints ?? this.spec.fork_of)
      this.findings.checkpoints = await quickBookkeeping('List the checkpoints', (worker) =>
        worker.listCheckpoints(this.id),
      );
    const { spec, findings } = this;
    // It has ended between two hosts, or before its journal was restored.
    if (findings.moves && !findings.summary?.turns)
      findings.summary = await bookkeeping('Store the trajectory that the checkpoints hold', (worker) =>
        worker.archiveLine(this.id, spec),
      );
    const result = resultOf(this.identity, this.findings, Date.now());
    const outcome =
      result.status === 'scored' ? `reward ${result.reward}` : (result.error?.kind ?? 'no reward');
    // After a release, the outcome was settled in an earlier workflow task.
    const run = this.findings.summary ? quickBookkeeping : bookkeeping;
    await run(`Record the result: ${result.status}, ${outcome}`, (worker) => worker.recordResult(result));
    upsertSearchAttributes([{ key: SEARCH.status, value: result.status }]);
    setCurrentDetails(`${result.status}, ${outcome}, after ${result.turns} turns`);
    return result;
  }

  private noteError({ kind, message, loss }: TrialError): void {
    if (this.findings.error) return;
    this.findings.error = { kind, message };
    this.loss = loss;
  }

  private runVerifier(patches: Exported | Unavailable, upcoming: Upcoming[]): Promise<Verdict> {
    if (this.spec.verify === 'task')
      return this.stay.phase('verify', 'work', 'Verify the work', (host, lease) =>
        host.verify(lease, this.limits, this.taskStep, upcoming),
      );
    if ('final' in patches)
      return this.verifyFresh('Verify the final patch in a new sandbox', {
        name: 'verifier',
        patch: patches.final,
        upcoming,
      });
    const why = `A fresh verification needs the final patch: ${patches.unavailable}`;
    if (patches.blame === 'policy')
      return Promise.resolve(zeroVerdict(why, { broken: why, evidence: patches.evidence }));
    throw new TrialError(patches.blame ?? 'sandbox', why);
  }

  private async cleanUp<T>(
    budget: 'destroy' | 'release',
    summary: string,
    call: HostCall<T>,
  ): Promise<T | undefined> {
    if (!this.stay.hasHost) return undefined;
    try {
      return await this.stay.phase('cleanup', budget, summary, call);
    } catch (error) {
      if (!(error instanceof TrialError)) throw error;
      // Without its host the trial has no trajectory. The host's reaper cleans up if it returns.
      if (error.kind === 'host_lost' || budget === 'release') this.noteError(error);
      else
        this.findings.retries.push({
          step: budget,
          attempt: 1,
          cause: `left to the reaper: ${error.message}`,
        });
      return undefined;
    }
  }

  private noteAttempts(step: string, attempt: number, cause: string): void {
    if (attempt > 1) this.findings.retries.push({ step, attempt, cause });
  }

  private deadlines(): Deadlines {
    const [{ limits, credit }, { slot }] = [this.spec, this.stay];
    // A verdict in doubt takes a canary, and up to two more runs.
    const verifications = 3 + (!credit ? 1 : 2 + (credit.blocks === 'all' ? credit.max_blocks : 1));
    return deadlines({
      request: limits,
      server: this.checked.timeouts,
      submitted_at: this.origin.deadline_from ?? Date.parse(this.identity.submitted_at),
      admitted: slot && { at: Date.now(), task: slot.task, verifications },
    });
  }
}
