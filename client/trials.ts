import type { WorkflowExecutionDescription } from '@temporalio/client';
import { memberIn } from '../core/advantages';
import { DEFAULT_HOST_GRACE_SEC } from '../core/deadlines';
import { messageOf, rootCause } from '../core/errors';
import { TRIAL_WORKFLOW } from '../core/names';
import { resultOf } from '../core/outcome';
import type { Origin } from '../core/origin';
import { parseTrialRequest } from '../core/request-checks';
import { parseTrialId, type TrialSpec } from '../core/request';
import { trialResultSchema, type PendingTrial, type Trial, type TrialResult } from '../core/result';
import { FILE, readGroup, readResult, writeResult } from '../store/store';
import { describe, identityOf, sizeOf, pendingTrial } from './describe';
import { Runs } from './runs';
import { isTemporalOutage } from './waiting';

/** Ample for a reaper to find a closed workflow and record it. */
const RELEASE_MS = 20_000;

export class Trials extends Runs<TrialResult, PendingTrial> {
  readonly kind = TRIAL_WORKFLOW;

  parse(id: string, request: unknown, origin: Origin): TrialSpec {
    parseTrialId(id);
    return parseTrialRequest(request, origin);
  }

  protected stored(id: string): Promise<TrialResult | null> {
    return readResult(this.store, id);
  }

  protected async unstored(description: WorkflowExecutionDescription): Promise<Trial> {
    const pending = pendingTrial(description);
    const status = description.status.name;
    if (status === 'RUNNING') return pending;
    const outcome = this.client.workflow.getHandle(pending.id).result();
    if (status === 'COMPLETED') return trialResultSchema.parse(await outcome);
    const why = await outcome.then(String, (error: unknown) => {
      if (isTemporalOutage(error)) throw error;
      return messageOf(rootCause(error));
    });

    // It was terminated, or its request was invalid. If it had a host, that host's reaper records it once the sandboxes are gone.
    const closedAt = description.closeTime?.getTime() ?? 0;
    if (pending.host !== null && (await this.awaitsReaper(pending.id, Date.now() - closedAt)))
      return { ...pending, step: 'cleanup' };
    const ending =
      status === 'FAILED' ? { error: { kind: 'task' as const, message: why } } : { aborted: true };
    const result = resultOf(
      identityOf(description),
      { ...ending, host: pending.host ?? undefined, timings: {}, retries: [] },
      closedAt,
    );
    // The reaper may have been quicker, and the first result stands.
    return (await writeResult(this.store, result)) ? result : ((await this.stored(pending.id)) ?? result);
  }

  /** Also covers a member that has no workflow yet. */
  override async cancel(id: string): Promise<boolean> {
    if (await super.cancel(id)) return true;
    if ((await this.unstarted(id)) === undefined) return false;
    await this.cancelUnstarted(id);
    return true;
  }

  /** A member of a group that waits for its turn, or that was cancelled as it waited. */
  protected override async unstarted(id: string): Promise<Trial | undefined> {
    const member = memberIn(id);
    const group = member && (await describe(this.client, member.group));
    if (!group || member.index >= sizeOf(group)) return undefined;
    // The group may have started it since it was looked for.
    if (await describe(this.client, id)) return this.get(id);
    if (group.status.name === 'RUNNING') {
      const started = (group.raw.pendingChildren ?? []).map((child) => child.workflowId);
      const isRemoved = started.length > 0 && !started.includes(id);
      return isRemoved ? undefined : { ...pendingTrial(group), id, group: group.workflowId };
    }
    // Only an aborted group can have left it unstarted. Otherwise it has run, and been removed.
    const ended = await readGroup(this.store, group.workflowId);
    const wasAborted = ended ? ended.status === 'aborted' : group.status.name !== 'COMPLETED';
    if (!wasAborted || ended?.members.some((each) => each.id === id && each.status !== 'aborted'))
      return undefined;
    const identity = { ...identityOf(group), id, group: group.workflowId, request_sha256: null };
    return resultOf(identity, { aborted: true, timings: {}, retries: [] }, group.closeTime?.getTime() ?? 0);
  }

  /** The trajectory is stored once the sandboxes are gone. If the slot was released before the workflow closed, no reaper follows. */
  private async awaitsReaper(id: string, closedForMs: number): Promise<boolean> {
    if (closedForMs >= 1000 * DEFAULT_HOST_GRACE_SEC) return false;
    return closedForMs < RELEASE_MS || !(await this.store.has(id, FILE.trajectory));
  }
}
