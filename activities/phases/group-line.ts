import { activityInfo, ApplicationFailure } from '@temporalio/activity';
import { setTimeout as sleep } from 'node:timers/promises';
import { memberId, membersAtFirst } from '../../core/advantages';
import type { GroupSpec } from '../../core/group';
import { GROUP_MUST_WAIT } from '../../core/names';
import type { CheckedRequest } from './check';

const LOOK_MS = 25;
/** A group that is slow to start holds up the next for no longer. */
const LONGEST_TURN_MS = 5000;

/**
 * A worker lets one group at a time start its members, so that they stand together in the slot queue.
 * Interleaved, every group would wait for its last member, and a trainer can use none before that.
 */
export class GroupLine {
  private last: Promise<unknown> = Promise.resolve();
  private length = 0;

  /** `isStarted` is also true of a group that has ended without its members. */
  constructor(private readonly isStarted: (groupId: string, lastMember: string) => Promise<boolean>) {}

  /** The turn lasts beyond `check`, until the group's last member has been started. */
  inTurn(id: string, check: () => Promise<CheckedRequest<GroupSpec>>): Promise<CheckedRequest<GroupSpec>> {
    // A local activity would hold a workflow task for as long as it waited.
    if (this.length > 0 && activityInfo().isLocal)
      throw ApplicationFailure.create({
        type: GROUP_MUST_WAIT,
        message: 'Another group is starting',
        category: 'BENIGN',
      });
    this.length++;
    const turn = this.last;
    const checked = turn.then(check);
    const overdue = turn.then(() => sleep(LONGEST_TURN_MS, undefined, { ref: false }));
    const started = checked.then((request) => this.untilStarted(id, request));
    this.last = Promise.race([started, overdue])
      .catch(() => undefined)
      .finally(() => this.length--);
    return checked;
  }

  private async untilStarted(id: string, { spec, cancelled }: CheckedRequest<GroupSpec>): Promise<void> {
    const size = membersAtFirst(spec);
    if (cancelled || size === 1) return;
    const giveUpAt = Date.now() + LONGEST_TURN_MS;
    do await sleep(LOOK_MS, undefined, { ref: false });
    while (Date.now() < giveUpAt && !(await this.isStarted(id, memberId(id, size - 1))));
  }
}
