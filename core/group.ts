import { z } from 'zod';
import { InputError } from './errors';
import { parseInput } from './parse';
import type { Origin } from './origin';
import { parseTrialRequest } from './request-checks';
import { parseTrialId, trialRequestSchema } from './request';
import { trialResultSchema } from './result';

const MAX_GROUP_SIZE = 256;
/** Members' ids extend the group's. */
const MAX_GROUP_ID_LENGTH = 150;

const sizing = z.object({
  n: z.int().min(1).max(MAX_GROUP_SIZE).describe('How many scored samples are wanted.'),
  on_failure: z
    .enum(['refill', 'shrink'])
    .default('refill')
    .describe('What becomes of a member that failed.'),
  max_refills: z.int().min(0).max(MAX_GROUP_SIZE).optional().describe('The default is n.'),
  oversample: z
    .int()
    .min(0)
    .max(MAX_GROUP_SIZE)
    .default(0)
    .describe('Extra members. Stragglers are cancelled once n are scored.'),
});

export const groupRequestSchema = trialRequestSchema.extend(sizing.shape);

const member = trialResultSchema
  .pick({ id: true, status: true, stop_reason: true, reward: true, error: true })
  .extend({
    advantage: z.number().nullable().describe('Null for a member that is not in the baseline.'),
  });

const identity = trialResultSchema.pick({ id: true, task: true, labels: true, submitted_at: true });

export const groupResultSchema = identity.extend({
  version: z.literal(1),
  status: z
    .enum(['scored', 'failed', 'aborted'])
    .describe('Scored if any member is, unless the group was cancelled.'),
  trial_ids: z
    .array(z.string())
    .describe('The members in the baseline: n of them, or fewer if the group shrank.'),
  rewards: z.array(z.number()).describe('In the order of trial_ids.'),
  advantages: z
    .array(z.number())
    .describe('(reward − mean) / (standard deviation + 1e-6), in the order of trial_ids.'),
  has_variance: z.boolean().describe('False when the group gives no gradient.'),
  members: z.array(member).describe('Every trial that was started, refills and stragglers included.'),
  finished_at: z.iso.datetime(),
  request_sha256: z.string().nullable(),
  task_sha256: trialResultSchema.shape.task_sha256,
  fork_of: trialResultSchema.shape.fork_of,
  value: z
    .number()
    .nullable()
    .optional()
    .describe("For forks: the mean reward, which is the value of that turn's state."),
});

export const pendingGroupSchema = identity.extend({
  status: z.literal('running'),
  members: z.array(z.object({ id: z.string() })).describe('The members that have not finished.'),
});

export type GroupRequest = z.input<typeof groupRequestSchema>;
export type GroupSpec = z.output<typeof groupRequestSchema>;
export type GroupMember = z.output<typeof member>;
export type GroupResult = z.output<typeof groupResultSchema>;
export type PendingGroup = z.output<typeof pendingGroupSchema>;
export type Group = GroupResult | PendingGroup;

export function parseGroupId(id: unknown): string {
  const parsed = parseTrialId(id);
  if (parsed.length > MAX_GROUP_ID_LENGTH)
    throw new InputError(`A group's id may have up to ${MAX_GROUP_ID_LENGTH} characters.`);
  return parsed;
}

export function parseGroupRequest(request: unknown, origin: Origin): GroupSpec {
  const { n, on_failure, max_refills, oversample, ...trial } = parseInput(
    groupRequestSchema,
    request,
    'Invalid request',
  );
  return { ...parseTrialRequest(trial, origin), n, on_failure, max_refills, oversample };
}
