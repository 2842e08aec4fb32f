import type { WorkflowExecutionDescription } from '@temporalio/client';
import { readGroup, writeGroup } from '../store/store';
import { asMember, groupResultOf, memberId } from '../core/advantages';
import {
  groupResultSchema,
  parseGroupId,
  parseGroupRequest,
  type Group,
  type GroupResult,
  type GroupSpec,
  type PendingGroup,
} from '../core/group';
import { GROUP_WORKFLOW, SEARCH } from '../core/names';
import type { Origin } from '../core/origin';
import { isFinal, type Trial } from '../core/result';
import { identityOf, sizeOf } from './describe';
import { NotFoundError } from './errors';
import { Runs } from './runs';
import type { Trials } from './trials';

export class Groups extends Runs<GroupResult, PendingGroup> {
  readonly kind = GROUP_WORKFLOW;

  constructor(private readonly trials: Trials) {
    super(trials.client, trials.store, trials.taskQueue);
  }

  parse(id: string, request: unknown, origin: Origin): GroupSpec {
    parseGroupId(id);
    return parseGroupRequest(request, origin);
  }

  protected stored(id: string): Promise<GroupResult | null> {
    return readGroup(this.store, id);
  }

  protected async unstored(description: WorkflowExecutionDescription): Promise<Group> {
    const identity = identityOf(description);
    const { id, task, labels, submitted_at } = identity;
    const waitingFor = (ids: string[]): PendingGroup => ({
      id,
      task,
      status: 'running',
      members: ids.map((member) => ({ id: member })),
      labels,
      submitted_at,
    });
    const status = description.status.name;
    if (status === 'RUNNING') {
      const isWaiting = description.typedSearchAttributes.get(SEARCH.status) === 'queued';
      const ids = isWaiting
        ? Array.from({ length: sizeOf(description) }, (_, index) => memberId(id, index))
        : (description.raw.pendingChildren ?? []).flatMap((child) => child.workflowId ?? []);
      return waitingFor(ids.sort());
    }
    if (status === 'COMPLETED')
      return groupResultSchema.parse(await this.client.workflow.getHandle(id).result());

    // It was terminated. Temporal cancels its members, and it is final once they have cleaned up.
    const members = await this.membersOf(id);
    if (!members.every(isFinal))
      return waitingFor(members.filter((member) => !isFinal(member)).map((member) => member.id));
    const result = groupResultOf(
      identity,
      members.map(asMember),
      'aborted',
      description.closeTime?.getTime() ?? 0,
    );
    await writeGroup(this.store, result);
    return result;
  }

  private async membersOf(id: string): Promise<Trial[]> {
    const members: Trial[] = [];
    try {
      for (;;) members.push(await this.trials.get(memberId(id, members.length)));
    } catch (error) {
      if (error instanceof NotFoundError) return members;
      throw error;
    }
  }
}
