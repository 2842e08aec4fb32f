/** Reads a trial's state off Temporal's description of its workflow. */
import {
  WorkflowNotFoundError,
  type Client,
  type WorkflowExecutionDescription,
  type WorkflowExecutionInfo,
} from '@temporalio/client';
import { z } from 'zod';
import { labelsFromTerms, SEARCH } from '../core/names';
import type { TrialIdentity } from '../core/outcome';
import { doingIn } from '../core/progress';
import { progressSchema, type PendingTrial, type Progress } from '../core/result';

const memoSchema = z.object({
  request_sha256: z.string().nullable().catch(null),
  stay: z.int().catch(0),
  members: z.int().catch(0),
});
/** The first release's workers send only these two, and have other words for a command. */
const heartbeatSchema = progressSchema.partial().required({ turn: true, doing: true });

const PHASE_NAMES: Record<string, string> = {
  createSandbox: 'create',
  restoreCheckpoint: 'create',
  beginStep: 'create',
  runAgent: 'agent',
  snapshot: 'snapshot',
  verify: 'verify',
  verifyFresh: 'verify fresh',
  destroySandboxes: 'cleanup',
  releaseSlot: 'cleanup',
  vacateSlot: 'cleanup',
};

export async function describe(
  client: Client,
  id: string,
  runId?: string,
): Promise<WorkflowExecutionDescription | null> {
  try {
    return await client.workflow.getHandle(id, runId).describe();
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return null;
    throw error;
  }
}

/** How often the trial has moved. */
export const stayOf = ({ memo }: WorkflowExecutionDescription): number => memoSchema.parse(memo ?? {}).stay;

/** How many members a group starts with. Zero for a trial, and for a group that an earlier release submitted. */
export const sizeOf = ({ memo }: Pick<WorkflowExecutionInfo, 'memo'>): number =>
  memoSchema.parse(memo ?? {}).members;

export function identityOf({
  workflowId,
  typedSearchAttributes: attributes,
  startTime,
  memo,
}: Omit<WorkflowExecutionInfo, 'raw'>): TrialIdentity {
  return {
    id: workflowId,
    task: attributes.get(SEARCH.task) ?? '',
    labels: labelsFromTerms(attributes.get(SEARCH.labels) ?? []),
    group: attributes.get(SEARCH.group) ?? null,
    submitted_at: startTime.toISOString(),
    request_sha256: memoSchema.parse(memo ?? {}).request_sha256,
  };
}

type Activity = NonNullable<WorkflowExecutionDescription['raw']['pendingActivities']>[number];

function progressOf(activity: Activity, phase: string): Progress {
  const details = Buffer.from(activity.heartbeatDetails?.payloads?.[0]?.data ?? []).toString();
  const beat = details === '' ? undefined : heartbeatSchema.safeParse(JSON.parse(details)).data;
  const began = activity.lastStartedTime ?? activity.scheduledTime;
  const isWaitingForWorker = (activity.attempt ?? 1) > 1 && !activity.lastStartedTime;
  return {
    ...beat,
    doing: isWaitingForWorker ? 'retrying' : beat && !beat.doing.includes(' ') ? beat.doing : doingIn(phase),
    turn: beat?.turn ?? 0,
    since: beat?.since ?? new Date(began ? 1000 * Number(began.seconds) : Date.now()).toISOString(),
    last_error: (isWaitingForWorker ? null : beat?.last_error) ?? activity.lastFailure?.message ?? null,
  };
}

/** Of the phase that is under way. */
export const heartbeatAgeMs = ({ raw }: WorkflowExecutionDescription): number =>
  Date.now() - 1000 * Number(raw.pendingActivities?.[0]?.lastHeartbeatTime?.seconds ?? 0);

/** A listing has no pending activities, so there the phase and turn are unknown. */
export function pendingTrial(info: WorkflowExecutionInfo | WorkflowExecutionDescription): PendingTrial {
  const { id, task, labels, group, submitted_at } = identityOf(info);
  const host = info.typedSearchAttributes.get(SEARCH.host) ?? null;
  const activity = 'pendingActivities' in info.raw ? info.raw.pendingActivities?.[0] : undefined;
  const step = PHASE_NAMES[activity?.activityType?.name ?? ''] ?? null;
  const progress = activity && step !== null ? progressOf(activity, step) : undefined;
  return {
    id,
    task,
    status: host === null ? 'queued' : 'running',
    step,
    turns: progress?.turn ?? 0,
    ...(progress && { progress }),
    reward: null,
    labels,
    group,
    host,
    submitted_at,
  };
}
