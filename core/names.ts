/** Names that clients, workflows and workers must agree on. */
import { defineSearchAttributeKey, type QueryDefinition, type SignalDefinition } from '@temporalio/common';

export const DEFAULT_TASK_QUEUE = 'trialflow';
export const TRIAL_WORKFLOW = 'trial';
export const GROUP_WORKFLOW = 'group';
export const CALLER_WORKFLOW = 'caller';
export const ASK_HOST_WORKFLOW = 'askHost';
export const PROBE_WORKFLOW = 'probe';

export const STILL_WAITING = { type: 'signal', name: 'stillWaiting' } as SignalDefinition;
export const PING = { type: 'query', name: 'ping' } as QueryDefinition<boolean>;

/** On a `/run` trial, the id of the `caller` workflow that stands for its gateway. */
export const CALLER_LABEL = 'miles.caller';
/** On a `/run` trial, when its call arrived. Its workflow may start much later. */
export const RECEIVED_LABEL = 'miles.received';

/** On a trial of `trialflow run --url`, which has no other way to say these. */
export const RUN_LABEL = 'trialflow.run';
export const GROUP_LABEL = 'trialflow.group';

/** The name by which a request asks for a task that is in the store. */
export const taskNamed = (sha256: string): string => `sha256:${sha256}`;
export const digestIn = (task: string): string | undefined => /^sha256:([\da-f]{64})$/.exec(task)?.[1];

/** Where trials wait for a host with a free slot. */
export const slotQueue = (taskQueue: string): string => `${taskQueue}-slots`;
/** Where groups wait for their turn to start their members. No pool's name holds a "+". */
export const groupQueue = (taskQueue: string): string => `${taskQueue}+groups`;
export const poolQueueOf = (queue: string): string => queue.replace(/\+groups$/, '');
/** The type of the failure that sends a group there. */
export const GROUP_MUST_WAIT = 'GroupMustWait';
/** Where the phases of an admitted trial run. */
export const hostQueue = (taskQueue: string, hostId: string): string => `${taskQueue}-host-${hostId}`;

export const SEARCH = {
  task: defineSearchAttributeKey('TrialflowTask', 'KEYWORD'),
  group: defineSearchAttributeKey('TrialflowGroup', 'KEYWORD'),
  host: defineSearchAttributeKey('TrialflowHost', 'KEYWORD'),
  status: defineSearchAttributeKey('TrialflowStatus', 'KEYWORD'),
  labels: defineSearchAttributeKey('TrialflowLabels', 'KEYWORD_LIST'),
};

export function labelTerms(labels: Record<string, string>): string[] {
  return Object.entries(labels).map(([key, value]) => `${key}=${value}`);
}

export function labelsFromTerms(terms: string[]): Record<string, string> {
  return Object.fromEntries(
    terms.map((term) => [term.slice(0, term.indexOf('=')), term.slice(term.indexOf('=') + 1)]),
  );
}

export function hasLabels(labels: Record<string, string>, wanted: Record<string, string>): boolean {
  return Object.entries(wanted).every(([key, value]) => labels[key] === value);
}
