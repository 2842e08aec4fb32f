import {
  ActivityFailure,
  ApplicationFailure,
  CancellationScope,
  ChildWorkflowFailure,
  condition,
  executeChild,
  isCancellation,
  ParentClosePolicy,
  upsertSearchAttributes,
  workflowInfo,
} from '@temporalio/workflow';
import type { CheckedRequest } from '../activities/phases/check';
import { asMember, groupResultOf, meanOf, memberId, membersAtFirst, type Member } from '../core/advantages';
import { deadlines, type Deadlines } from '../core/deadlines';
import { messageOf } from '../core/errors';
import type { GroupRequest, GroupResult, GroupSpec } from '../core/group';
import { SEARCH } from '../core/names';
import { forkedFrom } from '../core/outcome';
import type { Origin, PinnedTask } from '../core/origin';
import type { TrialSpec } from '../core/request';
import { withOwnSeed } from '../core/sample';
import { aheadOf, queuedAttributes, startOptions } from '../core/start';
import { bookkeeping, quickBookkeeping } from './bookkeeping';
import { pinTask } from './pin';
import { trial } from './trial';

/** n samples of one task, as child trials, with their advantages. */
export async function group(request: GroupRequest, origin: Origin = {}): Promise<GroupResult> {
  const { workflowId: id, startTime } = workflowInfo();
  const checked = await CancellationScope.nonCancellable(() =>
    quickBookkeeping('Check the request', (worker) => worker.checkGroupRequest(id, request, origin)),
  );
  const { spec, request_sha256 } = checked;
  upsertSearchAttributes([
    ...queuedAttributes(spec, id).filter(({ key }) => key.name !== SEARCH.status.name),
    { key: SEARCH.status, value: 'running' },
  ]);

  const members = new Members(checked, origin);
  let aborted = checked.cancelled || CancellationScope.current().consideredCancelled;
  try {
    if (!aborted) await members.fill();
  } catch (error) {
    if (!isCancellation(error)) throw error;
    aborted = true;
  }

  return CancellationScope.nonCancellable(async () => {
    const all = await members.stopStragglers();
    const identity = {
      id,
      task: spec.task,
      labels: spec.labels,
      group: id,
      submitted_at: startTime.toISOString(),
      request_sha256,
    };
    const scores = groupResultOf(identity, all, aborted ? 'aborted' : members.counted, Date.now());
    const value = scores.rewards.length > 0 ? meanOf(scores.rewards) : null;
    const result = {
      ...scores,
      task_sha256: members.pinned?.sha256,
      ...(spec.fork_of && { fork_of: forkedFrom(spec.fork_of), value }),
    };
    await bookkeeping(`Record the result: ${result.rewards.length} of ${spec.n} scored`, (worker) =>
      worker.recordGroup(result),
    );
    upsertSearchAttributes([{ key: SEARCH.status, value: result.status }]);
    return result;
  });
}

/** The samples must differ: a shared key would repeat one choice of block. */
function sampleOf({ n, on_failure, max_refills, oversample, ...spec }: GroupSpec, index: number): TrialSpec {
  const { credit } = spec;
  return {
    ...withOwnSeed(spec, index),
    ...(credit?.key !== undefined && { credit: { ...credit, key: `${credit.key}|${index}` } }),
  };
}

class Members {
  /** The first n to be scored. */
  readonly counted = new Set<string>();
  /** The one content of the task that every member gets. */
  pinned?: PinnedTask;
  private readonly started: Promise<Member>[] = [];
  private readonly unseen: Member[] = [];
  private readonly scope = new CancellationScope();
  private running = 0;

  constructor(
    private readonly checked: CheckedRequest<GroupSpec>,
    private readonly origin: Origin,
  ) {}

  /** Returns once n members are scored, or none is left running. */
  async fill(): Promise<void> {
    const { n, on_failure, max_refills = n } = this.checked.spec;
    this.pinned = await pinTask(this.checked, this.limits);
    let refills = on_failure === 'refill' ? max_refills : 0;
    for (let index = 0; index < membersAtFirst(this.checked.spec); index++) this.start();
    while (this.running > 0 && this.counted.size < n) {
      await condition(() => this.unseen.length > 0);
      const member = this.unseen.shift();
      this.running--;
      if (member?.status === 'scored') this.counted.add(member.id);
      if (
        member?.status === 'failed' &&
        refills > 0 &&
        this.counted.size + this.running < n &&
        this.isWorthRefilling(member)
      ) {
        refills--;
        this.start({ isRefill: true });
      }
    }
  }

  /** Cancels whoever is still running, and waits for their cleanup. */
  stopStragglers(): Promise<Member[]> {
    this.scope.cancel();
    return Promise.all(this.started);
  }

  /** A broken task would fail again, and after the cutoff no agent would get to run. */
  private isWorthRefilling({ error }: Member): boolean {
    return error?.kind !== 'task' && Date.now() < this.limits.agent_cutoff_at;
  }

  private get limits(): Deadlines {
    const { spec, timeouts } = this.checked;
    return deadlines({
      request: spec.limits,
      server: timeouts,
      submitted_at: workflowInfo().startTime.getTime(),
    });
  }

  private start({ isRefill = false } = {}): void {
    const { workflowId, startTime } = workflowInfo();
    const index = this.started.length;
    const id = memberId(workflowId, index);
    // A refill has to end before the group's client gives up, so its deadline counts from the group's start.
    const origin = {
      ...this.origin,
      timeouts: this.checked.timeouts,
      pinned: this.pinned,
      group: workflowId,
      deadline_from: startTime.getTime(),
    };
    // A terminated group must cancel its members rather than terminate them, so that they clean up.
    const options = {
      ...startOptions(id, sampleOf(this.checked.spec, index), origin, null),
      // Its group has waited its turn once, and the other members' samples wait for this one.
      ...(isRefill && { priority: aheadOf(this.checked.spec.priority) }),
      parentClosePolicy: ParentClosePolicy.REQUEST_CANCEL,
    };
    const ended = this.scope
      .run(() => executeChild(trial, options))
      .then(asMember, (error: unknown) => withoutResult(id, error));
    this.running++;
    this.started.push(ended);
    void ended.then((member) => this.unseen.push(member));
  }
}

/** The member was terminated, was cancelled before it began, or could not be started because its id is taken. */
function withoutResult(id: string, error: unknown): Member {
  const wasRefused = (cause: unknown): boolean =>
    cause instanceof ActivityFailure || cause instanceof ApplicationFailure;
  const aborted =
    isCancellation(error) || (error instanceof ChildWorkflowFailure && !wasRefused(error.cause));
  return {
    id,
    status: aborted ? 'aborted' : 'failed',
    stop_reason: null,
    reward: null,
    error: aborted ? null : { kind: 'sandbox', message: `Cannot start ${id}: ${messageOf(error)}` },
  };
}
