import type { Client, WorkflowExecutionDescription } from '@temporalio/client';
import pLimit from 'p-limit';
import type { Logger } from 'pino';
import type { Host } from '../../activities';
import { archiveTrajectory, destroySandboxes } from '../../activities/phases/release';
import { shellState } from '../../activities/sandbox/terminal/owner';
import type { Lease } from '../../activities/state/lease';
import { trialIdOf } from '../../activities/state/leases';
import { describe, stayOf } from '../../client/describe';
import { MAX_SECONDS } from '../../core/deadlines';
import { SEARCH } from '../../core/names';
import { resultOf } from '../../core/outcome';
import type { Place } from '../../core/pool';
import { DamagedError, nullIfDamaged } from '../../core/stored';
import { readLine } from '../../store/checkpoints';
import { FILE, writeResult } from '../../store/store';
import type { HostMetrics } from './metrics';

/** A batch terminate closes every trial of a host at once, and removing a container takes a good part of a second. */
const AT_ONCE = 16;

/** One item that fails or is slow holds up no other. The first failure is thrown at the end. */
async function forEach<T>(items: T[], work: (item: T) => Promise<void>): Promise<void> {
  const limit = pLimit(AT_ONCE);
  const runs = items.map((item) => limit(work, item));
  await Promise.allSettled(runs);
  await Promise.all(runs);
}

/** Frees what no workflow will: a terminated workflow skips its cleanup, and a host that was away missed it. */
export class Reaper {
  private reviewed = 0;

  constructor(
    private readonly host: Host,
    private readonly client: Client,
    private readonly metrics: HostMetrics,
    private readonly log: Logger,
  ) {}

  /** The more leases a sweep had to ask Temporal about, the longer until the next. */
  get pauseMs(): number {
    return Math.min(1000 + 40 * this.reviewed, 15_000);
  }

  async sweepLeases(): Promise<void> {
    const { leases, phases } = this.host;
    const attended = phases.attended();
    const doubtful = leases.names.filter((name) => !attended.has(name));
    this.reviewed = doubtful.length;
    await forEach(doubtful, async (name) => {
      let lease: Lease | null;
      try {
        lease = leases.get(name);
      } catch (error) {
        if (!(error instanceof DamagedError)) throw error;
        return this.discard(name, error);
      }
      if (lease) await this.review(lease);
    });
  }

  /** A lease comes before its sandboxes and goes after them, so a sandbox without one belongs to nobody, unless a shell is open in it. */
  async sweepSandboxes(place: Place): Promise<void> {
    const provider = this.host.provider(place);
    const refs = await provider.list();
    const held = this.host.leases.trialIds();
    await forEach(
      refs.filter((ref) => !held.has(ref.trialId) && shellState(ref.trialId) !== 'open'),
      async (ref) => {
        // Its own cleanup may have finished since the listing.
        if ((await provider.list(ref.trialId)).length === 0 || this.host.leases.trialIds().has(ref.trialId))
          return;
        await provider.destroy(ref);
        this.metrics.countReaped(1);
        this.log.warn({ trial: ref.trialId }, 'Reaped a sandbox that had no slot');
      },
    );
  }

  /** A trial that is running here fails at its next phase, and until then holds its slot. Its sandboxes are swept once that is free. */
  private async discard(name: string, damage: DamagedError): Promise<void> {
    const trial = trialIdOf(name);
    const workflow = await describe(this.client, trial);
    if (
      workflow?.status.name === 'RUNNING' &&
      workflow.typedSearchAttributes.get(SEARCH.host) === this.host.id
    )
      return;
    this.host.leases.free(name);
    this.log.warn({ trial }, `Reaped a slot. ${damage.message}`);
  }

  private async review(lease: Lease): Promise<void> {
    const { trial, run_id, temporal, pinned, spec } = lease.data;
    const workflow = await describe(this.client, trial.id, run_id);
    // The store still knows of a move when Temporal has forgotten the workflow.
    const line =
      !workflow && spec.checkpoints ? await readLine(this.host.store, trial.id).catch(nullIfDamaged) : null;
    if ((workflow ? stayOf(workflow) : (line?.stay ?? 0)) > lease.stay) {
      this.metrics.countReaped(await destroySandboxes(this.host, lease));
      this.host.leases.free(lease.name);
      return this.log.warn({ trial: trial.id }, 'Reaped the slot of a trial that has moved');
    }
    if (workflow?.status.name === 'RUNNING') {
      if (this.isSuperseded(lease, workflow)) this.host.leases.free(lease.name);
      return;
    }
    const mayRunElsewhere =
      !workflow &&
      temporal !== this.host.temporal &&
      Date.now() < Date.parse(trial.submitted_at) + 1000 * MAX_SECONDS;
    // The workflow may have released it since the listing.
    if (mayRunElsewhere || !this.host.leases.get(lease.name)) return;

    this.metrics.countReaped(await destroySandboxes(this.host, lease));
    const ranHere = (workflow?.typedSearchAttributes.get(SEARCH.host) ?? this.host.id) === this.host.id;
    // A frozen worker can take a slot after its trial has ended. That slot's empty journal must not replace the trajectory.
    const summary =
      ranHere && lease.fence.wasClaimed
        ? await archiveTrajectory(this.host, lease).catch(nullIfDamaged)
        : null;
    this.host.leases.free(lease.name);
    if (
      ranHere &&
      workflow?.status.name !== 'COMPLETED' &&
      !(await this.host.store.has(trial.id, FILE.result))
    ) {
      const result = resultOf(
        trial,
        {
          aborted: true,
          host: this.host.id,
          task_sha256: pinned?.sha256,
          fork_of: spec.fork_of,
          summary: summary ?? undefined,
          timings: {},
          retries: [],
        },
        Date.now(),
      );
      this.metrics.countResult(result);
      await writeResult(this.host.store, result);
    }
    this.log.warn(
      { trial: trial.id, workflow: workflow?.status.name ?? 'gone' },
      'Reaped a trial whose workflow had closed',
    );
  }

  /** The attempt that took this slot never got to say so, and the trial has moved on without it. */
  private isSuperseded(lease: Lease, workflow: WorkflowExecutionDescription): boolean {
    const admittedBy = workflow.typedSearchAttributes.get(SEARCH.host);
    if (admittedBy !== undefined) return admittedBy !== this.host.id;
    return (workflow.raw.pendingActivities ?? []).some(
      (activity) => (activity.attempt ?? 0) > lease.data.attempt,
    );
  }
}
