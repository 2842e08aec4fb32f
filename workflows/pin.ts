import {
  ActivityFailure,
  isCancellation,
  patched,
  proxyActivities,
  setCurrentDetails,
  sleep,
  workflowInfo,
} from '@temporalio/workflow';
import type { HostActivities } from '../activities';
import type { CheckedRequest } from '../activities/phases/check';
import type { Deadlines } from '../core/deadlines';
import { hostQueue } from '../core/names';
import type { PinnedTask } from '../core/origin';
import { askingOneHost } from './options';

/**
 * The task's content, for the whole trial or group. Where neither the submitter nor the worker that checked the request
 * has the task, the other hosts are asked in turn. Undefined if none has it: the host that admits the trial then says so.
 */
export async function pinTask(
  { spec, pinned, task_hosts = [] }: CheckedRequest,
  limits: Deadlines,
): Promise<PinnedTask | undefined> {
  if (pinned || task_hosts.length === 0 || !patched('pin-on-another-host')) return pinned;
  const giveUpAt = Math.min(Date.now() + limits.host_grace_ms, limits.agent_cutoff_at);
  const unanswered = [...task_hosts];
  for (let host; Date.now() < giveUpAt && (host = unanswered.shift()) !== undefined;) {
    try {
      setCurrentDetails(`Asking host ${host} for the task`);
      const options = askingOneHost(
        hostQueue(workflowInfo().taskQueue, host),
        `Pin the task on host ${host}`,
      );
      const found = await proxyActivities<HostActivities>(options).pinTask(spec.task);
      if (found) return found;
    } catch (error) {
      if (isCancellation(error) || !(error instanceof ActivityFailure)) throw error;
      // It may be restarting, and the only one with the task.
      unanswered.push(host);
      await sleep(1000);
    }
  }
  return undefined;
}
