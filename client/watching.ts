/** What only a trial's own host knows, and what the store has of a trial besides its result. */
import { WorkflowFailedError } from '@temporalio/client';
import { randomUUID } from 'node:crypto';
import { overviewOf } from '../core/checkpoints';
import { ASK_HOST_WORKFLOW, hasLabels, hostQueue, TRIAL_WORKFLOW } from '../core/names';
import { isFinal, type Checkpoints } from '../core/result';
import { nullIfDamaged } from '../core/stored';
import { entriesOf, type Trajectory } from '../core/trajectory';
import { readLine } from '../store/checkpoints';
import { isSilent, readNews, takeGlimpse } from '../store/live';
import { readRequest, type StoredRequest } from '../store/requests';
import { readTrajectory } from '../store/store';
import { openQuery } from '../temporal/visibility';
import type { askHost, Question } from '../workflows/ask-host';
import { describe, pendingTrial } from './describe';
import { HostSilentError, NotFoundError } from './errors';
import type { Trials } from './trials';

const ANSWER_MS = 10_000;

async function ask(
  { client }: Trials,
  taskQueue: string,
  host: string,
  question: Question,
  waitMs = 0,
): Promise<boolean | number> {
  const timeoutMs = waitMs + ANSWER_MS;
  try {
    return await client.workflow.execute<typeof askHost>(ASK_HOST_WORKFLOW, {
      workflowId: `_ask-${randomUUID()}`,
      taskQueue,
      args: [hostQueue(taskQueue, host), question, timeoutMs],
      workflowExecutionTimeout: timeoutMs,
    });
  } catch (error) {
    if (!(error instanceof WorkflowFailedError)) throw error;
    throw new HostSilentError(`Host ${host} does not answer. Its worker is down, or of an earlier release.`);
  }
}

/** A running trial's is what it has done so far, without tokens. Null if a finished trial left none. */
export async function trajectoryNow(trials: Trials, id: string): Promise<Trajectory | null> {
  const trial = await trials.get(id);
  const stored = await readTrajectory(trials.store, id);
  if (stored || isFinal(trial)) return stored;
  const [key, taskQueue] = [randomUUID(), (await describe(trials.client, id))?.taskQueue ?? trials.taskQueue];
  const isShared =
    trial.host !== null &&
    (await ask(trials, taskQueue, trial.host, { name: 'shareTrajectory', args: [id, key] }));
  const found = await (isShared ? takeGlimpse(trials.store, key) : readTrajectory(trials.store, id));
  return found ?? { version: 1, entries: [], retries: [] };
}

/** Waits up to `seconds` for the calls of the policy that trials with these labels have under way. Gives how many still are. */
export async function awaitCalls(
  trials: Trials,
  labels: Record<string, string>,
  seconds: number,
): Promise<number> {
  const { client, taskQueue } = trials;
  const hosts = new Set<string>();
  for await (const info of client.workflow.list({
    query: openQuery({ type: TRIAL_WORKFLOW, labels, taskQueue, status: 'running' }),
  })) {
    const trial = pendingTrial(info);
    if (trial.host !== null && hasLabels(trial.labels, labels)) hosts.add(trial.host);
  }
  // Temporal's index may not show a trial that has just begun.
  for (const news of await readNews(trials.store))
    if (news.task_queue === taskQueue && !isSilent(news)) hosts.add(news.host);
  const question: Question = { name: 'awaitCalls', args: [labels, 1000 * seconds] };
  const counts = await Promise.all(
    [...hosts].map((host) => ask(trials, taskQueue, host, question, 1000 * seconds)),
  );
  return counts.reduce<number>((sum, count) => sum + Number(count), 0);
}

/** Those that have reached the store. */
export async function checkpointsOf(trials: Trials, id: string): Promise<Checkpoints> {
  await trials.get(id);
  return overviewOf((await readLine(trials.store, id)) ?? { points: [], inherited: 0 });
}

/** `tools` are the schemas that the policy got, once the trial has ended. */
export async function requestOf(
  trials: Trials,
  id: string,
): Promise<StoredRequest & { tools: object[] | null }> {
  const [{ status }, stored] = await Promise.all([trials.get(id), readRequest(trials.store, id)]);
  if (!stored)
    throw new NotFoundError(
      `The trial "${id}" is ${status} and has no stored request: ${status === 'queued' ? 'it is stored once a worker has read it, which for a member is when its group has had its turn to queue' : 'no worker of this release has read it'}.`,
    );
  const trajectory = await readTrajectory(trials.store, id).catch(nullIfDamaged);
  const programs = entriesOf(trajectory?.entries ?? [], 'request').find(({ data }) => data.tools);
  return { ...stored, tools: trajectory?.tools ?? programs?.data.tools ?? null };
}
