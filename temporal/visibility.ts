/** Finds and cancels workflows through Temporal's index, which runs a moment behind the workflows themselves. */
import { WorkflowNotFoundError, type Client } from '@temporalio/client';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import {
  GROUP_WORKFLOW,
  hasLabels,
  labelsFromTerms,
  labelTerms,
  RECEIVED_LABEL,
  SEARCH,
  TRIAL_WORKFLOW,
} from '../core/names';
import { FILE, type Store } from '../store/store';

/** Pauses between looks, which together outlast the index's lag: milliseconds on SQL, up to two seconds on Elasticsearch. */
const LOOK_PAUSES_MS = [0, 200, 600, 1400];

/** A request that was sent before the cancel may reach its gateway this much after it. */
const JUST_NOW_MS = 300;

/** Quotes text as a string of Temporal's query language. */
const literal = (text: string): string => `'${text.replace(/['\\]/g, '\\$&')}'`;

export interface OpenFilter {
  type: string;
  labels?: Record<string, string>;
  taskQueue?: string;
  status?: string;
}

/** Temporal's SQL stores misread some characters of a list's item, quoted or not. */
const isSearchable = (term: string): boolean => /^[\w.=:/-]+$/.test(term);

/** It may find more than was asked for, so check the labels of what it finds. */
export function openQuery({ type, labels = {}, taskQueue, status }: OpenFilter): string {
  const fields = [
    ['WorkflowType', type],
    ['ExecutionStatus', 'Running'],
    ['TaskQueue', taskQueue],
    [SEARCH.status.name, status],
    ...labelTerms(labels)
      .filter(isSearchable)
      .map((term) => [SEARCH.labels.name, term]),
  ];
  return fields
    .flatMap(([name, value]) => (value === undefined ? [] : `${name} = ${literal(value)}`))
    .join(' AND ');
}

/** Returns false if Temporal knows no such workflow. Cancelling one that has closed succeeds and does nothing. */
export async function requestCancel(client: Client, id: string): Promise<boolean> {
  try {
    await client.workflow.getHandle(id).cancel();
    return true;
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return false;
    throw error;
  }
}

/** Cancels the open groups and trials that have all of `labels`, those just started included, but not later ones. Returns the trials' ids. */
export async function cancelLabelled(
  client: Client,
  store: Store,
  taskQueue: string,
  labels: Record<string, string>,
): Promise<string[]> {
  const until = Date.now() + JUST_NOW_MS;
  const seen = new Set<string>();
  const cancelled: string[] = [];
  const few = pLimit(16);
  const cancel = async (id: string, type: string): Promise<void> => {
    const hasEnded = await store.has(id, FILE.result);
    if (!hasEnded && (await requestCancel(client, id)) && type === TRIAL_WORKFLOW) cancelled.push(id);
  };
  for (const pauseMs of LOOK_PAUSES_MS) {
    await sleep(pauseMs);
    for (const type of [GROUP_WORKFLOW, TRIAL_WORKFLOW]) {
      const ids: string[] = [];
      for await (const { workflowId, startTime, typedSearchAttributes } of client.workflow.list({
        query: openQuery({ type, labels, taskQueue }),
      })) {
        const own = labelsFromTerms(typedSearchAttributes.get(SEARCH.labels) ?? []);
        const receivedAt = Date.parse(own[RECEIVED_LABEL] ?? '') || startTime.getTime();
        if (!seen.has(workflowId) && hasLabels(own, labels) && receivedAt <= until) ids.push(workflowId);
      }
      for (const id of ids) seen.add(id);
      await Promise.all(ids.map((id) => few(() => cancel(id, type))));
    }
  }
  return cancelled;
}
