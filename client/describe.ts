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
import type { PendingTrial } from '../core/result';

const memoSchema = z.object({ request_sha256: z.string().nullable().catch(null) });
const progressSchema = z.object({ turn: z.int() });

const STEP_NAMES: Record<string, string> = {
  createSandbox: 'create',
  beginStep: 'create',
  runAgent: 'agent',
  snapshot: 'snapshot',
  verify: 'verify',
  verifyFresh: 'verify fresh',
  destroySandboxes: 'cleanup',
  releaseSlot: 'cleanup',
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

/** A listing has no pending activities, so there the step and turn are unknown. */
export function pendingTrial(info: WorkflowExecutionInfo | WorkflowExecutionDescription): PendingTrial {
  const { id, task, labels, group, submitted_at } = identityOf(info);
  const host = info.typedSearchAttributes.get(SEARCH.host) ?? null;
  const activity = 'pendingActivities' in info.raw ? info.raw.pendingActivities?.[0] : undefined;
  const details = Buffer.from(activity?.heartbeatDetails?.payloads?.[0]?.data ?? []).toString();
  const turns = details === '' ? 0 : (progressSchema.safeParse(JSON.parse(details)).data?.turn ?? 0);
  const step = STEP_NAMES[activity?.activityType?.name ?? ''] ?? null;
  return {
    id,
    task,
    status: host === null ? 'queued' : 'running',
    step,
    turns,
    reward: null,
    labels,
    group,
    host,
    submitted_at,
  };
}
