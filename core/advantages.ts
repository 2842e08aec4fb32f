import type { GroupMember, GroupResult } from './group';
import type { TrialIdentity } from './outcome';

/** Keeps a group with almost no spread from dividing by almost nothing. verl and miles use the same value. */
const EPSILON = 1e-6;

export type Member = Omit<GroupMember, 'advantage'>;

export const memberId = (groupId: string, index: number): string => `${groupId}.${index}`;

/** The group whose member this id would be, and its place there. */
export function memberIn(id: string): { group: string; index: number } | undefined {
  const [, group, index] = /^(.+)\.(0|[1-9]\d{0,2})$/.exec(id) ?? [];
  return group === undefined ? undefined : { group, index: Number(index) };
}

/** How many trials a request starts, refills apart. */
export const membersAtFirst = ({ n = 1, oversample = 0 }: { n?: number; oversample?: number }): number =>
  n + oversample;

export const asMember = ({ id, status, stop_reason, reward, error }: Member): Member => ({
  id,
  status,
  stop_reason,
  reward,
  error,
});

export const meanOf = (rewards: number[]): number =>
  rewards.reduce((sum, reward) => sum + reward) / rewards.length;

/** GRPO's advantages, with the sample standard deviation. Equal rewards, or a single one, give exact zeros. */
export function advantagesOf(rewards: number[]): number[] {
  if (new Set(rewards).size < 2) return rewards.map(() => 0);
  const mean = meanOf(rewards);
  const deviation = Math.sqrt(
    rewards.reduce((sum, reward) => sum + (reward - mean) ** 2, 0) / (rewards.length - 1),
  );
  return rewards.map((reward) => (reward - mean) / (deviation + EPSILON));
}

/** `counted` names the members that make up the baseline. A member without a reward never does. */
export function groupResultOf(
  identity: TrialIdentity,
  members: Member[],
  counted: Set<string> | 'aborted',
  now: number,
): GroupResult {
  const baseline = members.flatMap(({ id, reward }) =>
    counted !== 'aborted' && counted.has(id) && reward !== null ? [{ id, reward }] : [],
  );
  const trial_ids = baseline.map(({ id }) => id);
  const rewards = baseline.map(({ reward }) => reward);
  const advantages = advantagesOf(rewards);
  const allAborted = counted === 'aborted' || members.every((member) => member.status === 'aborted');
  const { id, task, labels, submitted_at, request_sha256 } = identity;
  return {
    version: 1,
    id,
    task,
    status: allAborted ? 'aborted' : baseline.length > 0 ? 'scored' : 'failed',
    trial_ids,
    rewards,
    advantages,
    has_variance: new Set(rewards).size > 1,
    members: members.map((member) => ({
      ...member,
      advantage: advantages[trial_ids.indexOf(member.id)] ?? null,
    })),
    labels,
    submitted_at,
    finished_at: new Date(now).toISOString(),
    request_sha256,
  };
}
