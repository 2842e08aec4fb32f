import type { CommonWorkflowOptions, SearchAttributePair } from '@temporalio/common';
import { membersAtFirst } from './advantages';
import { HEARTBEAT_TIMEOUT_MS } from './deadlines';
import { labelTerms, SEARCH } from './names';
import type { Origin } from './origin';
import type { TrialSpec } from './request';

const PRIORITY_KEYS = { high: 1, normal: 3, low: 5 };

/** Before the trials of this priority, and after those of the next higher. Nothing goes before "high". */
export const aheadOf = (priority: TrialSpec['priority']): { priorityKey: number } => ({
  priorityKey: Math.max(PRIORITY_KEYS[priority] - 1, 1),
});

export type StartOptions<Args> = CommonWorkflowOptions & { workflowId: string; args: Args };

/** What makes a trial findable in Temporal from the moment that it is submitted. */
export function queuedAttributes(
  { task, labels }: Pick<TrialSpec, 'task' | 'labels'>,
  group?: string,
): SearchAttributePair[] {
  return [
    { key: SEARCH.task, value: task },
    { key: SEARCH.status, value: 'queued' },
    { key: SEARCH.labels, value: labelTerms(labels) },
    ...(group === undefined ? [] : [{ key: SEARCH.group, value: group }]),
  ];
}

/** How a trial or a group is started. `digest` tells a repeated submission from a conflicting one. */
export function startOptions<Spec extends TrialSpec & { n?: number; oversample?: number }>(
  id: string,
  spec: Spec,
  origin: Origin,
  digest: string | null,
): StartOptions<[Spec, Origin]> {
  return {
    workflowId: id,
    args: [spec, origin],
    workflowIdReusePolicy: 'REJECT_DUPLICATE',
    // A worker that dies holding a workflow task delays the trial by this much.
    workflowTaskTimeout: HEARTBEAT_TIMEOUT_MS,
    typedSearchAttributes: queuedAttributes(spec, origin.group),
    // Activities inherit it, so it orders the slot queue.
    priority: { priorityKey: PRIORITY_KEYS[spec.priority] },
    memo: { request_sha256: digest, ...(spec.n !== undefined && { members: membersAtFirst(spec) }) },
  };
}
