import { activityInfo, ApplicationFailure } from '@temporalio/activity';
import type { ServerTimeouts } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { requestDigest } from '../../core/identity';
import { poolQueueOf } from '../../core/names';
import type { Origin, PinnedTask } from '../../core/origin';
import type { TrialSpec } from '../../core/request';
import { beginLine, folderFor } from '../../store/checkpoints';
import { completeFork, inheritLine } from '../../store/forks';
import { withInputs } from '../../store/inputs';
import { writeRequest } from '../../store/requests';
import { FILE, wasCancelledEarly, type Store } from '../../store/store';
import { useTask } from '../../store/tasks';
import type { TaskPins } from '../task/pin';

export interface CheckedRequest<Spec = TrialSpec> {
  spec: Spec;
  timeouts: ServerTimeouts;
  request_sha256: string;
  /** A cancel for this id arrived before the trial did. */
  cancelled: boolean;
  pinned?: PinnedTask;
  /** If this worker lacks the task: the other hosts that may have it. */
  task_hosts?: string[];
}

export interface Checker {
  store: Store;
  /** For a request whose submitter set none. */
  timeouts: ServerTimeouts;
  tasksDir: string | undefined;
  pins: TaskPins;
  otherHostsWithTasks: (taskQueue: string) => Promise<string[]>;
}

/** The workers of a fleet do not all start at once. */
const STARTING_MS = 15_000;

async function pin(
  { pins, tasksDir, otherHostsWithTasks }: Checker,
  task: string,
  origin: Origin,
): Promise<Pick<CheckedRequest, 'pinned' | 'task_hosts'>> {
  if (origin.pinned || origin.task_dir !== undefined) return { pinned: origin.pinned };
  const pinned = await pins.pinNamed(tasksDir, task);
  // A group has asked the other hosts for all its members.
  if (pinned || (origin.group !== undefined && origin.run === undefined)) return { pinned };
  const { taskQueue, scheduledTimestampMs } = activityInfo();
  const task_hosts = await otherHostsWithTasks(poolQueueOf(taskQueue));
  if (tasksDir === undefined && task_hosts.length === 0 && Date.now() < scheduledTimestampMs + STARTING_MS)
    throw ApplicationFailure.create({ message: 'No worker has a tasks directory yet', category: 'BENIGN' });
  return { task_hosts };
}

/** Gives a fork's task, which is its parent's content whatever the folder holds by now. */
async function beginCheckpoints(
  store: Store,
  id: string,
  spec: TrialSpec,
  { group }: Origin,
): Promise<PinnedTask | undefined> {
  const folder = folderFor(activityInfo().workflowExecution?.runId ?? id);
  if (spec.fork_of) {
    const task = (await inheritLine(store, { id, folder, group }, spec, spec.fork_of))?.task;
    if (task) await useTask(store, task.sha256);
    return task;
  }
  if (spec.checkpoints && !('n' in spec)) await beginLine(store, id, folder);
  return undefined;
}

/** Requests are parsed here rather than in workflow code, so that a change of schema never breaks a replay. */
export async function checkRequest<Spec extends TrialSpec>(
  checker: Checker,
  id: string,
  origin: Origin,
  request: unknown,
  parse: (request: unknown, origin: Origin) => Spec,
): Promise<CheckedRequest<Spec>> {
  const { store } = checker;
  const timeouts = origin.timeouts ?? checker.timeouts;
  try {
    // trialflow's own front ends have filled in a fork's request, and may have taken its inputs out.
    const isComplete = origin.inputs !== undefined || origin.group !== undefined;
    const spec = parse(isComplete ? request : await completeFork(store, id, request), {
      ...origin,
      timeouts,
    });
    // Temporal forgets an id when its retention ends. The store does not.
    if (await store.has(id, FILE.result))
      throw new InputError(`The id "${id}" belongs to an earlier trial. Use a new id.`);
    const whole = await withInputs(store, spec, origin.inputs);
    const parents = await beginCheckpoints(store, id, whole, origin);
    const pinning = await pin(checker, spec.task, { ...origin, pinned: parents ?? origin.pinned });
    await writeRequest(store, id, whole, origin.run);
    return {
      spec,
      timeouts,
      request_sha256: requestDigest(whole),
      cancelled: await wasCancelledEarly(store, id, origin.deadline_from),
      ...pinning,
    };
  } catch (error) {
    throw error instanceof InputError
      ? ApplicationFailure.nonRetryable(error.message, 'InvalidRequest')
      : error;
  }
}
